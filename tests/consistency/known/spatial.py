from tests.consistency.known import aten, xfail

ROWS = [
    xfail(
        aten._upsample_bilinear2d_aa.vec,
        failure="wrong",
        message=r"replayed as aten\._upsample_\w+_aa\.\w+\(\w+\[\d+, \d+, \d+, 1\]",
        modes=["dynamic"],
        everywhere=True,
        pytorch="<2.16",
        reason="With antialiasing and a result one pixel wide, PyTorch's CPU kernel gives every "
        "row the value of the first; the graph resizes the rows",
    ),
]
