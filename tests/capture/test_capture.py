"""Models that are wrapped, hooked or built in one of PyTorch's modes."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.onnx.testing import assert_onnx_program
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from onnxscript_ops import export
from tests import support
from tests.support import DYNAMIC


def network():
    return nn.Sequential(nn.Linear(4, 5), nn.LayerNorm(5), nn.Tanh()).eval()


def check_any_batch(model, shapes=({0: "batch"},)):
    program, x = export(model, torch.randn(3, 4), dynamic_shapes=shapes), torch.randn(6, 4)
    with torch.no_grad():
        assert_close(program(x)[0], model(x))
    return program


def test_pytorchs_own_assertion_takes_the_program():
    program = export(network(), torch.randn(3, 4))
    assert_onnx_program(program)
    program.apply_weights({"0.bias": torch.arange(5.0)})
    with pytest.raises(AssertionError, match="not close"):
        assert_onnx_program(program)


def test_a_dim_that_is_too_wide_is_narrowed():
    def model(x):
        assert 3 <= x.shape[0] <= 9
        return x + 1

    check_any_batch(model, ({0: Dim("rows")},))


def test_axes_keep_their_names_and_need_not_be_equal():
    shapes = {0: "rows"}, {0: "lines"}
    program = export(lambda x, y: x + y, (torch.ones(3), torch.ones(3)), dynamic_shapes=shapes)
    assert [str(x.shape[0]) for x in program.model.graph.inputs] == ["rows", "lines"]
    assert program(torch.ones(1), torch.ones(4))[0].shape == (4,)


def test_one_name_on_axes_that_never_meet_does_not_tie_them():
    def model(source, target):
        return (source[:, None] * target).reshape(-1) / target.shape[0]

    same = [{0: "sequence"}] * 2
    support.check(
        model, *torch.randn(2, 3), dynamic=same, replay=[(torch.randn(2), torch.randn(5))]
    )


def test_hooks_are_part_of_the_model():
    model = network()
    model.register_forward_pre_hook(lambda module, args: args[0].sin())
    model[0].register_forward_hook(lambda module, args, output: output.relu())
    model.register_forward_hook(lambda module, args, output: output + 5)
    check_any_batch(model)


def test_an_autograd_function_under_checkpointing():
    class StraightThrough(torch.autograd.Function):
        forward = staticmethod(lambda context, x: x.round())
        backward = staticmethod(lambda context, gradient: gradient)

    check_any_batch(lambda x: checkpoint(StraightThrough.apply, x * 3, use_reentrant=False))


@pytest.mark.parametrize("shapes", [({0: "batch"},), {"input": {0: "batch"}}])
def test_a_compiled_module_keeps_its_signature_and_names(shapes):
    model = torch.compile(network(), backend="eager")
    with torch.compiler.set_stance("force_eager"):
        graph = check_any_batch(model, shapes).model.graph
    assert graph.inputs[0].name == "input"
    assert "0.bias" in graph.initializers


def test_a_hook_on_the_wrapper_of_a_compiled_module_is_kept():
    inner, x = network(), torch.randn(3, 4)
    model = torch.compile(inner, backend="eager")
    model.register_forward_hook(lambda module, args, output: output + 5)
    assert_close(export(model, x)(x)[0], inner(x) + 5)


def test_inference_mode_round_the_export_or_round_the_making_of_the_model():
    made_outside = network()
    with torch.inference_mode():
        check_any_batch(made_outside)
        made_inside = network()
    check_any_batch(made_inside)


def test_an_inference_tensor_that_the_model_writes_is_left_as_it_was():
    class Counter(nn.Module):
        def forward(self, x):
            return x + self.count.add_(1)

    with torch.inference_mode():
        model = Counter()
        model.count = torch.zeros(2)
        program = export(model, torch.ones(2), state=False)
    assert_close(model.count, torch.zeros(2))
    assert_close(program(torch.ones(2))[0], torch.full([2], 2.0))


@pytest.mark.parametrize("dtype", [torch.float64, torch.float16], ids=str)
def test_another_default_dtype(dtype):
    def model(x):
        return x / 3, x * 0.1, x.sqrt(), torch.where(x > 1, 0.1, 0.2), torch.ones(x.shape) / 7

    torch.set_default_dtype(dtype)
    try:
        support.check(model, torch.arange(5), dynamic=[{0: DYNAMIC}])
    finally:
        torch.set_default_dtype(torch.float32)


def test_an_example_size_of_one_is_not_equated_with_the_size_it_broadcasts_to():
    x, y = torch.randn(4, 3), torch.randn(1, 3)
    replay = [(torch.randn(6, 5), torch.randn(1, 5))]
    support.check(lambda x, y: ((x + y) * y.shape[0], y.var()), x, y, replay=replay, dynamic=True)
