"""Writes and loops take forms whose cost is linear, and change no bit of a result."""

import pytest
import torch

from onnxscript_ops.lowering.dead_code import subgraphs
from tests import support
from tests.support import DYNAMIC, EXACT, check, op_types


def whole(*shape):
    return torch.randint(-9, 9, shape, generator=torch.Generator().manual_seed(0)).float()


def in_bodies(program):
    loops = (node for node in program.model.graph.all_nodes() if node.op_type == "Loop")
    return [node for loop in loops for node in subgraphs(loop)[0].all_nodes()]


def results_as_large_as(x, nodes):
    values = (value for node in nodes for value in node.outputs)
    return [value for value in values if value.shape == x.shape]


def test_many_writes_give_one_tensor_of_the_full_size():
    def model(x):
        out = x.new_zeros(6, 4, 8)
        for d in range(6):
            out[d, :, d:] = x[:, : 8 - d]
            out[d, 1:3, 2:6] += out[d - 1, :2, :4]
        out[5, :, ::2], out[5, :, 1::2] = x[:, :4], x[:, 4:]
        return out

    graph = check(model, whole(4, 8), **EXACT).model.graph
    assert results_as_large_as(graph.outputs[0], graph) == [graph.outputs[0]]


@pytest.mark.parametrize("is_plain", [True, False])
def test_the_last_of_many_masks_wins(is_plain):
    def model(x):
        out = torch.zeros_like(x) if is_plain else x.clone()
        for k in range(5):
            out[x[..., k % 3] > k] = torch.tensor([k, -1.0, torch.inf])
        return out

    sizes = {"replay": [(whole(1, 40, 3),), (whole(0, 40, 3),)], "dynamic": [{0: DYNAMIC}]}
    program = check(model, whole(9, 40, 3), **sizes, **EXACT)
    assert op_types(program)["Where"] == (not is_plain)


def test_a_loop_copies_nothing_that_it_fills():
    def model(x):
        filtered, added, joined = x.clone(), x * -0.0, x[:2]
        for t in range(2, x.shape[0]):
            filtered[t] += filtered[t - 1] * 0.5 - filtered[t - 2] * 0.25
            added[t : t + 3] += x[t] * 0.1
            joined = torch.cat([joined, joined[-1:] + x[t : t + 1]])
        return filtered, 1 / added, joined

    torch.manual_seed(0)
    replay = [(torch.randn(n, 3).relu(),) for n in (0, 1, 2, 3, 30)]
    program = check(model, torch.randn(6, 3), replay=replay, dynamic=[{0: DYNAMIC}], **EXACT)
    graph = program.model.graph
    assert not results_as_large_as(graph.inputs[0], in_bodies(program))
    joins = [node for node in in_bodies(program) if node.op_type == "Concat"]
    assert not any(
        node.outputs[0].is_graph_output() and node.outputs[0].shape[0] != 2 for node in joins
    )


def test_a_row_outside_the_tensor_stops_the_run_after_the_loop():
    def model(x):
        out = torch.zeros(4, 3)
        for t in range(x.shape[0]):
            out[t] = x[t]
        return out

    program = check(model, whole(3, 3), replay=[(whole(0, 3),)], dynamic=[{0: DYNAMIC}], **EXACT)
    with pytest.raises(Exception, match="ScatterND"):
        support.run(program, whole(5, 3))


def test_what_is_hoisted_cannot_fail_a_loop_that_does_not_run():
    def model(x, table):
        h = torch.zeros(3)
        for row in x:
            h = h + row * table[2].abs()
        return h

    replay = [(whole(0, 3), whole(1, 3))]
    program = check(model, whole(4, 3), whole(5, 3), replay=replay, dynamic=[{0: DYNAMIC}] * 2)
    assert "Abs" in op_types(program) and "Abs" not in {x.op_type for x in in_bodies(program)}
    with pytest.raises(Exception, match="assumption each index is within"):
        support.run(program, whole(1, 3), whole(2, 3))


def running_total(x):
    total, out = x[0], torch.zeros_like(x)
    for t in range(len(x)):
        out[t] = total = total + x[t]
    return out


def test_a_long_loop_of_known_length_stays_a_loop():
    graph = check(running_total, whole(150, 2), **EXACT).model.graph
    assert len(list(graph.all_nodes())) < 20 and graph.outputs[0].shape == (150, 2)


def shrinking(x):
    for t in range(100):
        x = x[: 100 - t]
    return x


def looking_up(x):
    steps = {t: t % 3 for t in range(100)}
    for t in range(100):
        x = x + steps[t]
    return x


@pytest.mark.parametrize("model", [shrinking, looking_up])
def test_a_long_loop_that_needs_its_counter_as_a_constant_is_unrolled(model):
    program = check(model, whole(100), **EXACT)
    assert "Loop" not in op_types(program) and not program.assumptions


def test_tensorrt_fills_a_tensor_in_a_counted_loop_that_stacks_nothing():
    sizes = {"replay": [(whole(1, 2),), (whole(9, 2),)], "dynamic": [{0: DYNAMIC}]}
    graph = check(running_total, whole(5, 2), target="tensorrt", **sizes, **EXACT).model.graph
    (loop,) = (node for node in graph if node.op_type == "Loop")
    assert loop.inputs[0] is not None and len(loop.outputs) == len(loop.inputs) - 2


def test_tensorrt_gets_no_loop_that_the_model_does_not_need():
    def model(x):
        for _ in range(100):
            x = -x
        return x

    assert "Loop" not in op_types(support.export(model, whole(2), target="tensorrt"))
