"""What a graph may take for granted about its inputs' sizes: labels, and a program's ranges."""

import collections
import io
import warnings

import pytest
import torch
from torch.export import Dim
from torch.testing import assert_close

from onnxscript_ops import ExportError, export
from tests import support

N, AUTO = Dim("n"), {0: Dim.AUTO}


def rows(*counts):
    return tuple(torch.randn(count, 3) for count in counts)


def with_a_branch(a, b):
    return a * (b.mean(0, keepdim=True) if b.shape[0] != a.shape[0] else b)


def with_sizes_and_temporaries(a, b):
    scaled = ((a.relu() * 2).sin() + 1).cos() * b
    return (scaled.relu().exp().sin() * b.tanh().cos()).sum(0) / len(b), torch.cat([a, b]).mean(0)


@pytest.mark.parametrize("label", [N, "n"])
@pytest.mark.parametrize("model", [with_a_branch, with_sizes_and_temporaries])
def test_axes_of_one_label_may_differ_where_nothing_needs_them_equal(model, label):
    others = [rows(5, 5), rows(1, 6), rows(6, 1)]
    program = support.check(model, *rows(4, 4), dynamic=[{0: label}] * 2, replay=others)
    assert not program.assumptions


@pytest.mark.parametrize("first, second, factor", [(N, N, 1), ("n", "n", 1), (N, 2 * N, 2)])
def test_an_equality_that_the_labels_state_is_checked_and_not_refused(first, second, factor):
    def model(a, b):
        a = a + torch.zeros(512, 1)[: len(a)]
        return a if len(b) == factor * len(a) else a.sum()

    shapes = {0: first}, {0: second}
    program = export(model, rows(4, 4 * factor), dynamic_shapes=shapes, assumptions="refuse")
    a, b = rows(3, 3 * factor)
    assert_close(program(a, b)[0], a)
    with pytest.raises(Exception, match="assumption"):
        program(*rows(3, 5))


def test_an_equality_of_other_labels_is_refused():
    def model(a, b):
        return a if len(a) == len(b) else a.sum()

    with pytest.raises(ExportError, match="m == n"):
        export(model, rows(4, 4), dynamic_shapes=({0: "m"}, {0: "n"}), assumptions="refuse")
    program = export(model, rows(4, 4), dynamic_shapes=({0: "n"}, {0: "n"}))
    assert [entry.condition for entry in program.assumptions] == ["a.shape[0] == b.shape[0]"]


def test_attention_is_one_node_for_batches_of_one_name():
    def model(q, k):
        return torch.nn.functional.scaled_dot_product_attention(q, k, k)

    example = torch.randn(2, 2, 3, 8), torch.randn(2, 2, 5, 8)
    options = {"opset_version": 23, "target": "onnx"}
    program = support.check(model, *example, dynamic=[{0: "batch"}] * 2, **options)
    assert support.op_types(program) == {"Attention": 1}


def loaded(captured):
    file = io.BytesIO()
    torch.export.save(captured, file)
    return torch.export.load(file)


def exported(captured):
    with warnings.catch_warnings(action="ignore"):
        return export(captured)


def doubled_if(decides):
    return lambda a, b: a * 2 if decides(a.shape[0], b.shape[0]) else a


#: A model, its dynamic axes, the sizes of the example, others that it serves, and the rest.
PROGRAMS = {
    "lower bound": (doubled_if(lambda m, n: m > 3), AUTO, None, (4, 2), (9, 2), (3, 2)),
    "upper bound": (
        doubled_if(lambda m, n: m < 9), {0: Dim("m", max=6)}, None, (4, 2), (1, 2), (9, 2),
    ),
    "guard": (
        doubled_if(lambda m, n: m % 2 == 0 and min(m, n) / 2 > 1.2),
        AUTO, AUTO, (4, 5), (6, 3), (5, 5), (6, 2),
    ),
    "one Dim": (lambda a, b: a * b.shape[0], {0: N}, {0: N}, (4, 4), (1, 1), (2, 5)),
    "found equal": (doubled_if(lambda m, n: m == n), AUTO, AUTO, (4, 4), (3, 3), (2, 5)),
    "derived": (lambda a, b: a * b.shape[0], {0: N}, {0: 2 * N + 1}, (4, 9), (2, 5), (2, 6)),
    "multiple": (doubled_if(lambda m, n: m % 2 == 0), {0: 2 * N}, None, (4, 2), (6, 2), (5, 2)),
}  # fmt: skip


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_captured_program_stops_outside_what_it_was_captured_for(name):
    model, first, second, example, served, *others = PROGRAMS[name]
    shapes = ((first, second),)
    captured = torch.export.export(support.Function(model), rows(*example), dynamic_shapes=shapes)
    for program in map(exported, (captured, loaded(captured))):
        inputs = rows(*served)
        assert_close(program(*inputs)[0], model(*inputs))
        for sizes in others:
            with pytest.raises(Exception, match="assumption"):
                program(*rows(*sizes))


Pair = collections.namedtuple("Pair", "left right")
torch.utils._pytree._register_namedtuple(Pair, serialized_type_name="tests.input_sizes.Pair")


def test_stored_guards_find_nested_inputs_and_integers():
    class Model(torch.nn.Module):
        def forward(self, table, pair, *, count):
            sizes = table["a"][0].shape[0], pair.right.shape[0], count
            return pair.left * all(size % 2 == 0 for size in sizes)

    def arguments(first, second):
        return {"a": [torch.ones(first)]}, Pair(torch.ones(2), torch.ones(second))

    shapes = {"a": [AUTO]}, Pair(None, AUTO), Dim.AUTO
    captured = torch.export.export(Model(), arguments(4, 6), {"count": 8}, dynamic_shapes=shapes)
    captured.example_inputs = None
    program = exported(loaded(captured))
    assert program(*arguments(8, 4), count=6)[0].tolist() == [1, 1]
    for first, second, count in [(3, 4, 4), (4, 3, 4), (4, 4, 3)]:
        with pytest.raises(Exception, match="assumption"):
            program(*arguments(first, second), count=count)


def test_pytorchs_default_lower_bound_is_told_and_not_checked():
    model = torch.nn.Linear(3, 2)
    captured = loaded(torch.export.export(model, rows(4), dynamic_shapes=(AUTO,)))
    with pytest.warns(UserWarning, match="sizes of 2 or more") as caught:
        program = export(captured)
    assert caught[0].filename == __file__ and not program.assumptions
    (x,) = rows(1)
    assert_close(program(x)[0], model(x))
