"""A user's translation of an operator that writes to its arguments.

A graph's values cannot change, so it returns the operator's results and then what was written.
"""

from __future__ import annotations

from typing import Any

import torch

from onnxscript_ops.errors import Refusal
from onnxscript_ops.registry.calls import by_name, leaves
from onnxscript_ops.registry.declarations import lookup
from onnxscript_ops.translation.base import BaseTranslator
from onnxscript_ops.translation.conformance import MEND_THE_TRANSLATION
from onnxscript_ops.translation.mutation import written_arguments
from onnxscript_ops.translation.slots import Slot, fakes, paired


def applies(translator: BaseTranslator, op: Any) -> bool:
    if not hasattr(op, "_schema") or not op._schema.is_mutable or torch.Tag.inplace_view in op.tags:
        return False
    if op in translator.table:
        return True
    translation = lookup(op, False) or lookup(op, True)
    module = getattr(translation and translation.function, "__module__", "")
    return translation is not None and not module.startswith("onnxscript_ops.")


def call(translator: BaseTranslator, op: Any, args: Any, kwargs: Any, fake: Any) -> Any:
    """The slots for the call's results, after its writes are done."""
    given, names, returns = by_name(op, args, kwargs), written_arguments(op), op._schema.returns
    written = [x for x in leaves([given[name] for name in names]) if isinstance(x, Slot)]
    results = list(zip(returns, fake if len(returns) > 1 else [fake]))
    expected = [like for result, like in results if not result.alias_info] + fakes(written)
    try:
        if len(expected) == 1:
            computed = [translator.compute(op, args, kwargs, expected[0])]
        else:
            computed = translator.compute(op, args, kwargs, expected)
    except Refusal as refusal:
        if refusal.way_out == MEND_THE_TRANSLATION:
            refusal.way_out = f"return its results, then the new value of {' and '.join(names)}"
        raise
    for slot, value in zip(written, computed[len(computed) - len(written) :], strict=True):
        slot.write(value)
    new = iter(paired(computed, expected))
    slots = [
        given[_argument_returned(op, result)] if result.alias_info else next(new)
        for result, _ in results
    ]
    return slots if len(slots) > 1 else next(iter(slots), None)


def _argument_returned(op: Any, result: Any) -> str:
    """The argument that the schema marks with the same letter as a result, as in `Tensor(a!)`."""
    marked = (argument for argument in op._schema.arguments if argument.alias_info)
    return next(a.name for a in marked if a.alias_info.before_set == result.alias_info.before_set)
