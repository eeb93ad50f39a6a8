from tests.consistency.calls import INTEGERS
from tests.consistency.known import aten, xfail

ROWS = [
    xfail(
        aten.einsum.default,
        dtypes=INTEGERS[1:],
        modes=["dynamic"],
        failure="refused",
        message="dtype depends on",
        reason="PyTorch gives int64 unless an axis that it sums over has size 1, so an example "
        "with such a dynamic axis is refused",
    ),
]
