"""Does a model run right, and if not, which operator is wrong and whose fault is it?

`docs/finding-a-mismatch.md` is the manual. Read `api`, `diagnosis`, and then `search` and `blame`
in `localization`, for the method.
"""

from onnxscript_ops.verifier.api import compare, verify, verify_export
from onnxscript_ops.verifier.errors import InputError
from onnxscript_ops.verifier.reporting.findings import Culprit
from onnxscript_ops.verifier.reporting.report import Report, VerificationError

__all__ = [
    "Culprit",
    "InputError",
    "Report",
    "VerificationError",
    "compare",
    "verify",
    "verify_export",
]
