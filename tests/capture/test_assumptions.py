"""The ledger: what is listed, what is said, and what each policy does."""

import json
import os
import warnings

import onnx_ir as ir
import pytest
import torch
from torch.export import Dim

from onnxscript_ops import ExportError, export, runtimes, verify
from tests import support

ROWS = ({0: "rows"},)
OTHER_RUNTIMES = {
    "ONNXSCRIPT_OPS_ORT_1_20": "onnxruntime",
    "ONNXSCRIPT_OPS_OPENVINO": "onnxruntime:OpenVINO",
    "ONNXSCRIPT_OPS_NATIVE_OPENVINO": "openvino",
    "ONNXSCRIPT_OPS_WEB": "web",
}
SPECS = [f"{spec}@{os.environ[x]}" for x, spec in OTHER_RUNTIMES.items() if x in os.environ]


def other_ranks(x):
    assert x.shape[0] % 2 == 0
    return x.sum() if x.shape[0] > 4 else x + 1


def line(offset):
    return f"tests/capture/test_assumptions.py:{other_ranks.__code__.co_firstlineno + offset}"


def test_they_are_listed_in_the_users_names_and_one_warning_has_those_that_pytorch_serves():
    with pytest.warns(UserWarning) as caught:
        program = export(other_ranks, torch.ones(4), dynamic_shapes=ROWS)
    listed = [(x.condition, x.source, x.raises) for x in program.assumptions]
    assert listed == [("rows % 2 == 0", line(1), True), ("rows <= 4", line(2), False)]
    (warning,) = (str(x.message) for x in caught)
    assert f"rows <= 4, at {line(2)}" in warning and "% 2" not in warning
    stored = json.loads(program.model.metadata_props["assumptions"])
    assert [tuple(entry.values()) for entry in stored] == listed


@pytest.mark.filterwarnings("ignore:The graph stops")
@pytest.mark.parametrize("spec", ["onnxruntime", *SPECS])
@pytest.mark.parametrize("opset", [11, 20])
def test_a_check_stops_the_run_even_without_metadata(spec, opset):
    options = {"opset_version": opset, "metadata": False, "input_names": ["x"]}
    program = export(other_ranks, torch.ones(4), dynamic_shapes=ROWS, **options)
    with runtimes.resolve(spec) as runtime:
        session = runtime.load(ir.to_proto(program.model), threads=2)
        assert session.run({"x": torch.ones(2)})[0].tolist() == [2, 2]
        for rows in (3, 6):
            with pytest.raises(runtimes.RunError):
                session.run({"x": torch.ones(rows)})


def test_the_check_comes_before_the_work_that_would_fail():
    def model(x):
        assert x.shape[0] % 2 == 0
        return x.view(2, -1)

    with pytest.raises(Exception, match="assumption rows % 2 == 0"):
        export(model, torch.ones(4), dynamic_shapes=ROWS)(torch.ones(3))


def test_refuse_spares_the_models_own_assertions():
    with pytest.raises(ExportError, match=f"rows <= 4, at {line(2)}"):
        export(other_ranks, torch.ones(4), dynamic_shapes=ROWS, assumptions="refuse")
    shapes = ({0: Dim("rows", max=4)},)
    program = export(other_ranks, torch.ones(4), dynamic_shapes=shapes, assumptions="refuse")
    assert "rows % 2 == 0" in [entry.condition for entry in program.assumptions]
    with pytest.raises(Exception, match="assumption rows <= 4"):  # the capture relied on the bound
        program(torch.ones(6))


def test_a_bound_that_nothing_relies_on_is_not_checked():
    program = export(torch.sin, torch.ones(4), dynamic_shapes=(({0: Dim("n", min=3, max=5)},),))
    assert not program.assumptions and program(torch.ones(9))[0].shape == (9,)


def test_ignore_writes_no_check():
    with warnings.catch_warnings(action="error", category=UserWarning):
        program = export(other_ranks, torch.ones(4), dynamic_shapes=ROWS, assumptions="ignore")
    assert support.op_types(program) == {"Add": 1} and not program.assumptions


def test_another_policy_is_refused():
    with pytest.raises(ExportError, match="'check', 'refuse', 'ignore'"):
        export(other_ranks, torch.ones(4), assumptions="warn")


@pytest.mark.parametrize("strict", [False, True])
def test_the_guards_of_a_program_that_was_captured_elsewhere_are_checked(strict):
    model = support.Function(lambda x: x + 1 if x.shape[0] % 3 == 1 else x - 1)
    shapes = (({0: Dim.AUTO},),)
    captured = torch.export.export(model, (torch.ones(4),), dynamic_shapes=shapes, strict=strict)
    with pytest.warns(UserWarning, match="The graph stops"):
        program = export(captured)
    assert program(torch.ones(7))[0].tolist() == [2] * 7
    with pytest.raises(Exception, match="assumption"):
        program(torch.ones(6))


def test_a_branch_on_a_size_in_the_body_of_a_while_loop_is_checked():
    def model(x):
        def step(count, y):
            return count + 1, y + 1 if y.shape[0] > 3 else y - 1

        return torch.while_loop(lambda count, y: count < 2, step, (torch.tensor(0), x))[1]

    with pytest.warns(UserWarning, match="rows > 3"):
        program = export(model, torch.ones(4), dynamic_shapes=ROWS)
    assert program(torch.ones(5))[0].tolist() == [3] * 5
    with pytest.raises(Exception, match="assumption"):
        program(torch.ones(2))


def test_a_program_with_branches_and_loops_can_be_dumped_and_verified(tmp_path):
    def model(x):
        total = torch.zeros(())
        for value in x:
            total = total + (value if value > 0 else x.mean())
        return total / len(x[1:])

    options = {"dump_exported_program": True, "artifacts_dir": tmp_path}
    x = torch.tensor([1.0, -2.0, 3.0])
    program = export(model, x, dynamic_shapes=ROWS, **options)
    assert verify(program, (x,), model=model).ok
    loaded = torch.export.load(tmp_path / "onnx_export.pt2").module()
    torch.testing.assert_close(loaded(x), model(x))


def test_a_dynamic_size_of_1_broadcasts_against_an_empty_axis():
    support.check(lambda x: x + torch.ones(0, 3), torch.ones(1, 3), dynamic=[{0: Dim.DYNAMIC}])


def test_tensor_split_at_positions_from_data():
    x, other = torch.randn(5, 2), [torch.randn(9, 2), torch.tensor([4, -2])]
    dynamic = [{0: Dim.DYNAMIC}, None]
    support.check(torch.tensor_split, x, torch.tensor([1, 3]), dynamic=dynamic, replay=[other])


def test_tensor_split_into_a_number_of_sections_from_data():
    x, other = torch.randn(5, 2), [torch.randn(9, 2), torch.tensor(2)]
    options = {"dynamic": [{0: Dim.DYNAMIC}, None], "replay": [other]}
    with pytest.warns(UserWarning, match="== 2"):
        program = support.check(torch.tensor_split, x, torch.tensor(2), **options)
    with pytest.raises(runtimes.RunError, match="assumption"):
        support.run(program, x, torch.tensor(3))
