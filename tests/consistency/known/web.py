"""From runs on onnxruntime-web 1.31.1, under Node 20."""

from tests.consistency.known import On, aten, xfail

ROWS = [
    xfail(
        aten.glu.default,
        everywhere=True,
        on=On(runtime="web"),
        failure="load",
        message="unsupported data type: 16",
        reason="A model's inputs and outputs cannot be bfloat16",
    ),
]
