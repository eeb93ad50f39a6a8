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
    assert {path.parent.name for path in importers} == {"torch_adapter"}
