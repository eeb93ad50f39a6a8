"""`verify(model=...)`: faults of the capture, declared stops, branches and autocast."""

import dataclasses
import inspect
import json

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import onnxscript_ops
from onnxscript_ops.verifier import InputError, VerificationError, verify
from tests.verifier.support import Function, sample, stock

ROWS = ({0: torch.export.Dim.AUTO},)


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    (offset,) = [n for n, line in enumerate(lines) if text in line]
    return f"test_against_the_model.py:{first + offset}"


def rows_tried(report):
    return {int(run.inputs.partition("[")[2].split(",")[0]) for run in report.runs}


def far_branch(x):
    y = x.sin()
    if x.shape[0] < 100:  # here
        y = y * 2
    return y.cos()


def branch_on_parity(x):
    if x.shape[0] % 2:  # here
        x = F.pad(x, (0, 0, 0, 1))
    return x.mean(0)


def branch_on_one_size(x):
    y = x.cos()
    return y + 1 if x.shape[0] * 3 == 51 else y  # here


def frozen_size(x):
    y = x.sin()
    y = y[: int(x.shape[0] / 2)]  # here
    return y.cos()


def more_results(x):
    y = x.sin()
    if x.shape[0] > 20:  # here
        return y, y
    return y


@pytest.mark.parametrize(
    "function",
    [far_branch, branch_on_parity, branch_on_one_size, frozen_size, more_results],
)
def test_what_the_stock_capture_baked_in_is_found_with_its_line(function, local):
    model, x = Function(function), sample(6, 3)
    program = stock(model, x, dynamic_shapes=ROWS)
    report = verify(program, (x,), model=model, runtime=local)
    (culprit,) = report.culprits
    assert not report.ok and culprit.blame == "capture"
    assert culprit.source.endswith(line_of(function, "# here"))
    assert "the capture" in str(report) and json.loads(report.to_json())["ok"] is False


def test_both_sides_of_a_range_are_tried_and_one(local):
    model, x = Function(torch.sin), sample(6, 3)
    program = stock(model, x, dynamic_shapes=({0: torch.export.Dim("n", min=4, max=40)},))
    report = verify(program, (x,), model=model, runtime=local)
    assert report.ok and rows_tried(report) >= {1, 3, 4, 40, 41}


def test_a_boundary_that_would_exhaust_the_memory_is_named_and_not_tried(local):
    model, x = Function(lambda x: x @ x.T), sample(6, 3)
    program = stock(model, x, dynamic_shapes=({0: torch.export.Dim("n", max=100_000)},))
    report = verify(program, (x,), model=model, runtime=local)
    assert report.ok and "axis 0 of x at 100001" in report.notes[0]


def test_a_wrong_translation_is_still_the_translations(local):
    model = Function(lambda x: x.sin().tanh())
    program = onnxscript_ops.export(model, sample(), dynamic_shapes=ROWS)
    next(node for node in program.model.graph if node.op_type == "Sin").op_type = "Cos"
    (culprit,) = verify(program, model=model, runtime=local).culprits
    assert (culprit.op, culprit.blame) == ("aten.sin.default", "translation")


def test_export_holds_the_graph_against_the_model_and_not_its_capture(tmp_path):
    def two_faced(x):
        return x.sin() * (2 if torch.compiler.is_exporting() else 3)  # here

    with pytest.raises(VerificationError, match=line_of(two_faced, "# here")) as raised:
        onnxscript_ops.export(two_faced, sample(), verify=True, compare=False)
    with pytest.raises(InputError, match="capture's"):
        raised.value.report.save_reproducer(tmp_path / "bug")
    raised.value.report.save_html(tmp_path / "report.html")


def test_slots_arrays_and_class_attributes_are_left_as_they_were(local):
    @dataclasses.dataclass(slots=True)
    class Tally:
        total: torch.Tensor
        calls: int = 0

    class Counting(nn.Module):
        runs = 0

        def __init__(self):
            super().__init__()
            self.tally, self.visits = Tally(torch.zeros(1)), np.zeros(2)

        def forward(self, x):
            if not torch.compiler.is_exporting():
                self.tally.total.add_(1)
                self.tally.calls += 1
                self.visits += 1
                Counting.runs += 1
            return x.sin()

    model = Counting().eval()
    assert verify(onnxscript_ops.export(model, sample()), model=model, runtime=local).ok
    assert (model.tally.total, model.tally.calls, model.visits.sum(), Counting.runs) == (0, 0, 0, 0)


def test_the_model_and_its_inputs_are_left_as_they_were(local):
    held, calls = {"total": torch.zeros(32)}, []

    class Busy(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.drop, self.count = nn.BatchNorm1d(32), nn.Dropout(), 0

        def forward(self, x):
            if not torch.compiler.is_exporting():
                self.count, self.last = self.count + 1, x
                self.norm.running_mean.data = self.norm.running_mean + 1
                held["total"].add_(1)
                calls.append(x)
            return self.drop(self.norm(x.neg_()))

    model, x = Busy(), sample()
    with pytest.warns(UserWarning):
        program = onnxscript_ops.export(model, x.clone(), dynamic_shapes=ROWS)
    before = {name: value.clone() for name, value in model.state_dict().items()}
    generator = torch.get_rng_state()
    assert verify(program, (x,), model=model, runtime=local, other_sizes=False).ok
    torch.testing.assert_close(dict(model.state_dict()), before, rtol=0, atol=0)
    assert (model.count, hasattr(model, "last"), calls, held["total"].any()) == (
        0,
        False,
        [],
        False,
    )
    assert torch.equal(x, sample()) and torch.equal(generator, torch.get_rng_state())


def test_objects_and_keywords_in_another_order_reach_the_model(local):
    @dataclasses.dataclass
    class Pair:
        left: torch.Tensor
        right: torch.Tensor

    def model(pair, *, a, b):
        return Pair(pair.left - a, pair.right / b), None, 3

    pair, kwargs = Pair(sample(2), sample(3)), {"a": sample(2) * 2, "b": sample(3) + 9}
    program = onnxscript_ops.export(model, (pair,), kwargs=kwargs)
    assert verify(program, (pair,), dict(reversed(kwargs.items())), model=model, runtime=local).ok


def test_padded_positions_of_an_encoder_are_no_false_alarm(local):
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1).eval()
    args, kwargs = (sample(2, 3, 8),), {"src_key_padding_mask": torch.ones(2, 3).triu(2).bool()}
    program = onnxscript_ops.export(model, args, kwargs=kwargs)
    assert verify(program, args, kwargs, model=model, runtime=local).ok


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("with_model", [True, False])
def test_an_export_under_autocast_is_verified_outside_it(dtype, with_model, local):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), Function(lambda x: x.float() * 3)).eval()
    with torch.autocast("cpu", dtype):
        program = onnxscript_ops.export(model, sample())
    options = {"model": model if with_model else None, "runtime": local}
    assert verify(program, thorough=True, **options).ok
    next(node for node in program.model.graph if node.op_type == "Tanh").op_type = "Sigmoid"
    assert [c.op for c in verify(program, **options).culprits] == ["aten.tanh.default"]


def test_an_export_outside_autocast_is_verified_inside_it(local):
    program = onnxscript_ops.export(model := nn.Linear(32, 32), sample())
    with torch.autocast("cpu"):
        assert verify(program, model=model, runtime=local).headline == "Agrees"


def nested_branches(x):
    def positive(x):
        return torch.cond(x.max() > 1e9, torch.tan, torch.sin, (x,))

    return torch.cond(x.sum() > 0, positive, torch.cos, (x,))


def test_each_side_of_a_branch_is_run_or_named(local):
    model, x = Function(nested_branches), sample().abs()
    program = onnxscript_ops.export(model, x)
    report = verify(program, (x,), model=model, runtime=local)
    (side,) = report.unreached
    assert report.ok and side.endswith("when true")
    assert side in report.notes[0]
    next(n for n in program.model.graph.all_nodes() if n.op_type == "Cos").op_type = "Sin"
    assert len(verify(program, (x,), runtime=local, other_sizes=False).unreached) == 2
    assert [c.op for c in verify(program, (x,), model=model, runtime=local).culprits] == ["cond"]


def test_a_branch_on_a_size_is_reached_at_its_boundary(local):
    model = Function(lambda x: torch.cond(x.shape[0] > 50, torch.sin, torch.cos, (x,)))
    report = verify(onnxscript_ops.export(model, sample(), dynamic_shapes=ROWS), runtime=local)
    assert report.ok and not report.unreached and {50, 51} <= rows_tried(report)
