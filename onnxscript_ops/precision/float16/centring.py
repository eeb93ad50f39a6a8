"""Takes a large offset out of a norm's input, which changes nothing but the rounding.

The norm can then be float16. In float32 it would not be safe either: a GPU's kernel may take the
variance as the mean square less the squared mean, which cancels.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

import onnx_ir as ir

from onnxscript_ops.precision import running
from onnxscript_ops.precision.editing import Editor
from onnxscript_ops.precision.operators import is_one_of, operands
from onnxscript_ops.precision.probing import Probe

_NORMS = frozenset(("InstanceNormalization", "LayerNormalization"))
#: An offset is large if it is this many times what is left without it.
_LARGE = 8


def centre_norms(model: ir.Model, samples: Sequence[running.Sample]) -> None:
    """Centre the input of each norm in which a sample shows a large offset, in place."""
    norms = {str(node.name) for node in model.graph.all_nodes() if _can_be_centred(node)}
    if not norms:
        return
    pairs = _centre(copy := running.working_copy(model), norms)
    probe = Probe(copy, {name: 1 for pair in pairs.values() for name in pair})
    runs = [probe.run(sample.inputs)[0] for sample in samples]
    offset = {
        norm
        for norm, (given, centred) in pairs.items()
        if any(centred in peaks and peaks[given] > _LARGE * peaks[centred] for peaks in runs)
    }
    _centre(model, offset)


def _can_be_centred(node: ir.Node) -> bool:
    x = operands(node).get(0) if is_one_of(node, _NORMS) else None
    return (
        x is not None and x.shape is not None and x.const_value is None and len(node.outputs) == 1
    )


def _centre(model: ir.Model, norms: Collection[str]) -> dict[str, tuple[str, str]]:
    """Centre the inputs of these norms. Returns the names of each one's input, before and after."""
    editor, pairs = Editor(model), {}
    for node in [node for node in model.graph.all_nodes() if node.name in norms]:
        x = node.inputs[0]
        assert x is not None and x.shape is not None
        is_layer = node.op_type == "LayerNormalization"
        first = node.attributes.get_int("axis", -1) % len(x.shape) if is_layer else 2
        mean = editor.reduce("ReduceMean", x, list(range(first, len(x.shape))), keepdims=1)
        centred = editor.op("Sub", x, mean)
        mean.type, centred.type, centred.shape = x.type, x.type, x.shape
        node.prepend(editor.take(node))
        node.replace_input_with(0, centred)
        pairs[str(node.name)] = str(x.name), str(centred.name)
    return pairs
