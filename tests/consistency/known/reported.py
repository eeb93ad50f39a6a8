"""Faults that others have reported, on platforms where this suite has not been run.

Our translations are written to avoid them. Whoever runs the suite there should make each row
strict, or delete it.
"""

import math

from tests.consistency.known import On, aten, xfail

LAYER_NORMS = (aten.layer_norm.default, aten.native_layer_norm.default)

ROWS = [
    xfail(
        aten.native_layer_norm.default,
        on=On(os="darwin", runtime="onnxruntime", provider="CPU"),
        when=lambda call: math.prod(call["normalized_shape"]) == 1,
        failure="wrong",
        reason="On a row of one element, rstd is off by 0.4% (onnxruntime issue 20676)",
        reported=True,
    ),
    xfail(
        aten.glu.default,
        on=On(runtime="onnxruntime", version="==1.21.*", provider="Dml"),
        when=lambda call: call["dim"] not in (-1, call["self"].ndim - 1),
        failure="wrong",
        reason="Along an inner axis, Split, Sigmoid and Mul multiply the wrong elements",
        reported=True,
    ),
    xfail(
        *LAYER_NORMS,
        on=On(runtime="onnxruntime", version="==1.13.*", provider="CUDA"),
        opsets=range(14, 17),
        when=lambda call: len(call["normalized_shape"]) > 1,
        failure="wrong",
        reason="A training build gets the decomposed form wrong over two axes",
        reported=True,
    ),
]
