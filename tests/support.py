"""Exports a function or a module, runs it, and holds the results against PyTorch."""

import collections
import copy

import onnx_ir as ir
import torch
from torch.utils import _pytree as pytree

import onnxscript_ops
from onnxscript_ops import runtimes

DYNAMIC = torch.export.Dim.DYNAMIC
EXACT = {"rtol": 0.0, "atol": 0.0}


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, *args):
        return self.function(*args)


def cloned(tree):
    return pytree.tree_map_only(torch.Tensor, torch.clone, tree)


def as_onnx(tree):
    """The tensors of a result as a graph holds them: complex ones as pairs of reals."""
    found = [x.detach() for x in pytree.tree_leaves(tree) if isinstance(x, torch.Tensor)]
    return [torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in found]


def export(model, *args, dynamic=None, **options):
    """`dynamic` is True for every axis that PyTorch allows, or one entry for each argument."""
    if dynamic is True:
        dynamic = [(torch.export.Dim.AUTO,) * x.ndim for x in args]
    shapes = None if dynamic is None else (tuple(dynamic),)
    return onnxscript_ops.export(
        Function(model), cloned(args), kwargs={}, dynamic_shapes=shapes, verbose=False, **options
    )


def loaded(program, threads=1):
    """A function that runs the graph."""
    names = [value.name for value in program.model.graph.inputs]
    session = runtimes.resolve().load(ir.to_proto(program.model), threads=threads)
    return lambda *args: session.run(dict(zip(names, as_onnx(args), strict=True)))


def run(program, *args, threads=1):
    return loaded(program, threads)(*args)


def check(model, *args, replay=(), threads=1, rtol=None, atol=None, **options):
    """Export with `args`, compare on them and on each of `replay`, and return the program."""
    program = export(model, *args, **options)
    for feed in (args, *replay):
        with torch.no_grad():
            expected = as_onnx(copy.deepcopy(model)(*cloned(feed)))
        actual = run(program, *feed, threads=threads)
        torch.testing.assert_close(actual, expected, rtol=rtol, atol=atol, equal_nan=True)
    return program


def op_types(program):
    return collections.Counter(node.op_type for node in program.model.graph.all_nodes())
