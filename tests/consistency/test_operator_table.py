import pytest
import torch

from scripts import operator_table
from tests.consistency import opinfo
from tests.consistency.known import On, aten, xfail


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


def test_a_platform_lists_its_silent_failures_and_counts_the_others():
    rows = [
        xfail(aten.relu.default, failure=kind, reason=f"It is {kind}", on=On(runtime="web"))
        for kind in ("wrong", "load", "run")
    ]
    text = operator_table.by_platform(rows)
    assert "It is wrong" in text and "It is load" not in text and text.endswith(": 2.\n")


def test_only_consecutive_opsets_become_a_range():
    assert operator_table.opsets(range(11, 18)) == "opset 11 to 17"
    assert operator_table.opsets([11, 18, 20]) == "opset 11, 18, 20"
