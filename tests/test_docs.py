"""Every Python example in the manual runs, and every link in it leads somewhere."""

import pathlib
import re
import runpy

import pytest

import onnxscript_ops.generation.parts  # noqa: F401  # its translations must outlast the examples
from onnxscript_ops.registry import declarations
from scripts import api_reference

ROOT = pathlib.Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.S | re.M)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.M)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(examples, PAGES)), ids=lambda page: page.name)
def test_the_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = {key: list(translations) for key, translations in declarations.declarations().items()}
    monkeypatch.setattr(declarations, "_table", table)  # examples register translations
    script = tmp_path / "example.py"  # scripts and control flow are read from their source
    script.write_text("\n".join(examples(page)), encoding="utf-8")
    runpy.run_path(str(script), run_name="example")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        linked = page.parent / file if file else page
        assert linked.exists(), file
        assert not anchor or anchor in anchors(linked), anchor


def test_the_api_reference_is_up_to_date():
    assert api_reference.PAGE.read_text("utf-8") == api_reference.page(), "run `nox -s docs`"
