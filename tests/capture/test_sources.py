"""Functions keep their control flow wherever their source is, and whatever syntax it uses."""

import ast
import gc
import importlib
import linecache
import sys
import zipfile

import pytest
import torch

from tests import support
from tests.capture.programs import equal_at, rows, signs, stops_at_last

HALVING = """
import torch

def model(x):
    while torch.linalg.norm(x) > 1:
        x = x / 2
    return x
"""
#: By the Python that brought the syntax.
SYNTAX = {
    (3, 11): """
def outer():
    Number = float
    def model(x):
        limit: Number = 1.0
        try:
            if x.shape[0] > 3:
                x = x + limit
        except* KeyError:
            pass
        return x
    return model
model = outer()
""",
    (3, 12): """
class Scaling[Scale]:
    def apply[T, *Rest, **P](self, x: T, *rest: *Rest) -> T:
        type Pair[U] = tuple[U, T]
        y: T = x
        if x.shape[0] > 3:
            type Inner = list[Scale]
            y = y + len(T.__name__) + len(f"{"a"}{Inner.__name__}")
        return y * len(Pair.__type_params__)
model = Scaling().apply
""",
    (3, 13): """
def model[T = int](x: T):
    return x + T.__default__(2.5) if x.shape[0] > 3 else x
""",
    (3, 14): """
def model(x: NotDefined) -> NotDefined:
    def shifted(y: NotDefined):
        return y + 1
    try:
        step = {}["step"]
    except KeyError, IndexError:
        step = t"{2:>{3}}".interpolations[0].value
    if x.shape[0] > 3:
        x = shifted(x) * step
    return x
""",
}


def imported(place, monkeypatch):
    monkeypatch.syspath_prepend(place)
    monkeypatch.setitem(sys.modules, "elsewhere", None)  # so that it is forgotten afterwards
    del sys.modules["elsewhere"]
    return importlib.import_module("elsewhere")


def test_in_a_zip_archive(tmp_path, monkeypatch):
    with zipfile.ZipFile(tmp_path / "models.zip", "w") as archive:
        archive.writestr("elsewhere.py", HALVING)
    model = imported(tmp_path / "models.zip", monkeypatch).model
    equal_at(signs(1, 100), has=["Loop"])(model)()


def test_in_a_notebook_cell(monkeypatch):
    """IPython keeps a cell in linecache, and compiles it statement by statement."""
    file, scope = "<ipython-input-1-0123456789ab>", {}
    entry = len(HALVING), None, HALVING.splitlines(keepends=True), file
    monkeypatch.setitem(linecache.cache, file, entry)
    for statement in ast.parse(HALVING).body:
        exec(compile(ast.Module([statement], []), file, "exec"), scope)
    equal_at(signs(1, 100), has=["Loop"])(scope["model"])()


def test_in_a_module_that_was_edited_and_loaded_again(tmp_path, monkeypatch):
    (file := tmp_path / "elsewhere.py").write_text(HALVING)
    module = imported(tmp_path, monkeypatch)
    linecache.getlines(str(file))
    file.write_text("\n\n" + HALVING.replace("/ 2", "/ 3"))
    equal_at(signs(1, 100), has=["Loop"])(importlib.reload(module).model)()


@pytest.mark.parametrize("version", [x for x in SYNTAX if x <= sys.version_info], ids=str)
def test_new_syntax(version, tmp_path, monkeypatch):
    (tmp_path / "elsewhere.py").write_text(SYNTAX[version])
    equal_at(rows(2, 5))(imported(tmp_path, monkeypatch).model)()


@equal_at(rows(2, 1, 3, 4, 9), has=["If"])
def test_a_match_on_sizes(x):
    match x.shape:
        case (_,):
            return x
        case (1, _):
            y = x + 1
        case (2 | 3, width):
            y = x * width
        case (height, _) if height > 5:
            return x - height
        case _:
            y = -x
    return y.sin()


@equal_at(signs(1, -1, 0.1), has=["If"])
def test_a_match_on_data(x):
    match torch.sign(x.sum().round() - 1).int().item():
        case 1:
            x = x.cos()
        case other if other < 0:
            x = x + other
    return x


@stops_at_last([[(2, 3), (2, 3)], [(4, 3), (4, 3)], [(4, 3), (1, 3)]])
def test_a_comparison_that_only_raises_is_an_assertion(x, y):
    """From Python 3.13, one instruction compares and takes the truth."""
    if x.shape[0] > 99 or x.shape[0] == 7:
        raise ValueError
    if x.shape[0] != y.shape[0]:
        raise ValueError
    if x.shape != y.shape:
        raise ValueError
    return x + y


def test_a_debugger_is_set_aside_only_on_python_3_11():
    def model(x):
        return x + (sys.gettrace() is debugger)

    def debugger(frame, event, argument):
        return None

    earlier = sys.gettrace()
    sys.settrace(debugger)
    try:
        program = support.export(model, torch.zeros(()))
        assert sys.gettrace() is debugger
    finally:
        sys.settrace(earlier)
    assert support.run(program, torch.zeros(()))[0] == (sys.version_info >= (3, 12))


def test_a_function_that_the_collector_has_frozen():
    def model(x):
        while x.norm() > 1:
            x = x / 2
        return x

    gc.freeze()
    try:
        equal_at(signs(1, 9), has=["Loop"])(model)()
        assert not any(x is model for x in gc.get_objects())
    finally:
        gc.unfreeze()
