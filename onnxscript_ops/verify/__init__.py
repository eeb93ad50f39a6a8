"""Does a model run right, and if not, which operator is wrong and whose fault is it?

`docs/finding-a-mismatch.md` is the manual. Read `api`, `diagnosis`, and then `search` and `blame`
in `localization`, for the method. Calling this package calls its function `verify`.
"""

import importlib
import sys
import types

from onnxscript_ops.verify.api import compare, verify, verify_export
from onnxscript_ops.verify.errors import InputError
from onnxscript_ops.verify.reporting.findings import Culprit
from onnxscript_ops.verify.reporting.report import Report, VerificationError

__all__ = [
    "Culprit",
    "InputError",
    "Report",
    "VerificationError",
    "compare",
    "verify",
    "verify_export",
]


class _CallablePackage(types.ModuleType):
    """`onnxscript_ops.verify` names both this package and its function, so it has to be both."""

    __call__ = __wrapped__ = staticmethod(verify)

    def __reduce__(self) -> tuple[object, ...]:
        return importlib.import_module, (self.__name__,)


sys.modules[__name__].__class__ = _CallablePackage
