"""The private modules and classes of PyTorch that the capture works with."""

import torch.fx.experimental._config
from torch import _numpy as numpy_on_tensors
from torch._C import _functorch
from torch._decomp import decomposition_table
from torch._decomp.decompositions import upsample_compute_output_size
from torch._dispatch.python import no_python_dispatcher
from torch._dynamo.variables.tensor import SymNodeVariable
from torch._export import non_strict_utils
from torch._functorch import eager_transforms, vmap
from torch._higher_order_ops import utils as hop_utils
from torch._higher_order_ops.scan import scan
from torch._library.utils import is_impure
from torch._ops import HigherOrderOperator
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorConverter, FakeTensorMode
from torch.export import _trace as export_trace
from torch.fx import _lazy_graph_module
from torch.fx.experimental import proxy_tensor
from torch.nested._internal import nested_tensor
from torch.onnx._internal.exporter import _flags
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map
from torch.utils._sympy.functions import Max, Min, Mod, PythonMod
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis
