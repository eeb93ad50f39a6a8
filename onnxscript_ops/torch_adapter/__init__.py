"""Everything that we need from PyTorch's private modules. No other folder imports them."""

from onnxscript_ops.torch_adapter.fakes import (
    SYMBOLS,
    HigherOrderOperator,
    OpOverload,
    decomposition,
    expression,
    fake_mode_of,
    faking,
    is_autocast,
    is_composite,
    is_fake,
    new_fake_mode,
    pytree,
    shares_storage,
    storage_of,
    trace,
    writing_to_clones,
    written_storages,
    written_tensors,
)
from onnxscript_ops.torch_adapter.scanning import scan
from onnxscript_ops.torch_adapter.stock import (
    stock_node,
    stock_operators,
    stock_recorder,
    stock_recording,
    stock_value,
)
from onnxscript_ops.torch_adapter.tracing import capturing, uncompiled
