"""Access to PyTorch's private names. No other folder imports them."""

from onnxscript_ops.torch_compat.fakes import (
    SYMBOLS,
    Args,
    HigherOrderOperator,
    Int,
    Keywords,
    Operator,
    OpOverload,
    decomposition,
    expression,
    fake_mode_of,
    faking,
    is_autocast,
    is_composite,
    is_fake,
    is_traced,
    new_fake_mode,
    on_real_tensors,
    pytree,
    shares_storage,
    storage_of,
    trace,
    writing_to_clones,
    written_storages,
    written_tensors,
)
from onnxscript_ops.torch_compat.scanning import scan
from onnxscript_ops.torch_compat.stock import (
    stock_node,
    stock_operators,
    stock_recorder,
    stock_recording,
    stock_value,
)
