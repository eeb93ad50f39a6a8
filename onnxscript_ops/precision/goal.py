"""What the user asks for: a type, and how far the outputs may be from the model's."""

from __future__ import annotations

import dataclasses
import math
import numbers

from onnxscript_ops.errors import ExportError

DEFAULT_TOLERANCES = {"float32": 1e-4, "float16": 0.01, "int8": 0.1, "int4": 0.25}
PRECISIONS = tuple(DEFAULT_TOLERANCES)
#: The samples may use this share of the tolerance. The rest is room for other inputs, and with
#: float16 also for GPUs that sum in another order.
_SHARES = {"float32": 1.0, "float16": 0.6, "int8": 0.75, "int4": 0.75}
_WIDER = {"float16": "float32", "int8": "float16", "int4": "int8"}


class OfFirstOutput(float):
    """A tolerance for a graph's first output alone. The others must only stay finite."""


@dataclasses.dataclass(frozen=True)
class Goal:
    precision: str
    tolerance: float
    bounds_all_outputs: bool = True

    @staticmethod
    def of(precision: str, tolerance: float | None) -> Goal:
        if precision not in PRECISIONS:
            names = ", ".join(map(repr, PRECISIONS))
            raise ExportError(f"precision must be one of {names}, not {precision!r}.")
        if tolerance is None:
            return Goal(precision, DEFAULT_TOLERANCES[precision])
        is_number = isinstance(tolerance, numbers.Real) and not isinstance(tolerance, bool)
        if not is_number or not 0 < tolerance < math.inf:
            raise ExportError(f"tolerance must be a finite number above 0, not {tolerance!r}.")
        return Goal(precision, float(tolerance), not isinstance(tolerance, OfFirstOutput))

    @property
    def aim(self) -> float:
        """The largest error that the samples may show."""
        return _SHARES[self.precision] * self.tolerance

    def refusal(self, reason: str, way_out: str) -> ExportError:
        return ExportError(
            f"precision={self.precision!r} cannot be met within tolerance={self.tolerance:g}: "
            f"{reason}.\n  What to do: {way_out}."
        )

    def out_of_reach(self, wide: float, narrow: float) -> ExportError:
        """The refusal, from the errors with nothing narrowed and with everything."""
        if wide > self.aim:
            reason = f"the error is {wide:.2g} before anything is narrowed"
        else:
            reason = f"no layer can be narrowed with an error of {self.aim:.2g} or less"
            reason += ", which would leave room for other inputs than the samples"
        ways = []
        if math.isfinite(narrow):
            enough = _rounded_up(narrow / _SHARES[self.precision])
            ways.append(
                f"pass tolerance={enough:g} to narrow all that can be, for an error of {narrow:.2g}"
            )
        if wide <= self.aim and self.precision in _WIDER:
            ways.append(f"try precision={_WIDER[self.precision]!r}")
        elif wide > DEFAULT_TOLERANCES["float32"]:
            ways.append("export without precision and with verify=True, to see what differs")
        return self.refusal(reason, ", or ".join(ways) or "export without precision")


def _rounded_up(x: float) -> float:
    """`x` rounded up to two digits, with a margin for the order of a runtime's sums."""
    step = 10.0 ** (math.floor(math.log10(x)) - 1) if x else 1e-8
    return float(f"{math.ceil(1.05 * x / step) * step:.2g}")
