"""Does a model run right, and if not, which operator is wrong and whose fault is it?

`docs/finding-a-mismatch.md` is the manual. Read `api`, `inquiry`, `search` and `blame`, in that
order, for the method.
"""

from onnxscript_ops.verify.api import compare, verify, verify_export
from onnxscript_ops.verify.errors import InputError, VerificationError
from onnxscript_ops.verify.report import Culprit, Report

__all__ = [
    "Culprit",
    "InputError",
    "Report",
    "VerificationError",
    "compare",
    "verify",
    "verify_export",
]
