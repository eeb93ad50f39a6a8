"""Where each input of a captured program lies among the arguments of a call."""

from __future__ import annotations

from torch.export import ExportedProgram

from onnxscript_ops.torch_compat import pytree, trees


def structures(program: ExportedProgram) -> dict[str | int, pytree.TreeSpec]:
    """How each argument is nested, by its name or else its position."""
    call = program.module_call_graph[0].signature
    assert call is not None
    positional, named = call.in_spec.children()
    names = (call.forward_arg_names or range(positional.num_children))[: positional.num_children]
    return dict(zip([*names, *trees.keys(named)], [*positional.children(), *named.children()]))


def paths(program: ExportedProgram) -> list[trees.Path]:
    """For each input, the name of its argument and the keys that lead to it."""
    branches = structures(program).items()
    return [(name, *path) for name, branch in branches for path in trees.paths(branch)]
