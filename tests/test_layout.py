"""The rules of the layout that import-linter cannot see."""

import pathlib
import re

import onnxscript_ops

PACKAGE = pathlib.Path(onnxscript_ops.__file__).parent
PRIVATE_IMPORT = re.compile(r"^\s*(from|import) torch[\w.]*(\._| import \(?\s*_)", re.M)


def test_only_the_adapter_imports_private_modules_of_torch():
    importers = [
        path for path in PACKAGE.rglob("*.py") if PRIVATE_IMPORT.search(path.read_text("utf-8"))
    ]
    assert {path.parent.name for path in importers} == {"torch_compat"}


def test_translations_ask_for_facts_and_do_not_match_on_producers():
    files = (path for folder in ("ops", "numerics") for path in (PACKAGE / folder).rglob("*.py"))
    looking = [x.name for x in files if re.search(r"made_by|\.producer\(", x.read_text("utf-8"))]
    assert looking == ["facts.py"]
