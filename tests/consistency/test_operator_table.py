import pytest
import torch

from scripts import operator_table
from tests.consistency import opinfo
from tests.consistency.known import aten


def test_the_page_of_operators_is_up_to_date():
    release = ".".join(torch.__version__.split(".")[:2])
    if f"from torch {release}." not in opinfo.INDEX.read_text(encoding="utf-8"):
        pytest.skip("the page is made with the PyTorch of the index; others have other overloads")
    is_current = operator_table.PAGE.read_text(encoding="utf-8") == operator_table.page()
    assert is_current, "docs/operators.md is stale: run `nox -s docs`"


def test_overloads_are_grouped_under_their_operator():
    ops = [aten.relu.default, aten.add.Tensor, aten.add.Scalar]
    assert operator_table.names(ops) == "`add` (Scalar, Tensor), `relu`"


def test_a_reason_cannot_break_out_of_its_cell():
    text = operator_table.table(["Why"], [["|x| <b>\n1"]])
    assert text.splitlines()[2:] == [r"| \|x\| &lt;b> 1 |"]
