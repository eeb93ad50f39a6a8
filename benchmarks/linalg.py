"""Cost and accuracy of the linear algebra, beside PyTorch eager: `python -m benchmarks.linalg`.

Times are the least process time of several runs on one thread. An error is the largest difference
from PyTorch in float64, over the largest element of the result, in the worst matrix of the batch.
"""

from __future__ import annotations

import argparse
import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import onnx_ir as ir
import torch
from torch import linalg

import onnxscript_ops
from onnxscript_ops import runtimes

SHAPES = [(1024, 4, 4), (1, 64, 64)]


def general(shape: tuple[int, ...], condition: float) -> torch.Tensor:
    """Singular values that fall evenly, on a logarithmic scale, from 1 to 1 / `condition`."""
    u, v = (linalg.qr(torch.randn(shape, dtype=torch.float64)).Q for _ in range(2))
    return u * condition ** -torch.linspace(0, 1, shape[-1], dtype=torch.float64) @ v.mT


def definite(shape: tuple[int, ...], condition: float) -> torch.Tensor:
    root = general(shape, condition**0.5)
    return root @ root.mT


def _product_of_svd(u: torch.Tensor, s: torch.Tensor, vh: torch.Tensor) -> torch.Tensor:
    return u * s.unsqueeze(-2) @ vh


def _product_of_eig(values: torch.Tensor, vectors: torch.Tensor) -> torch.Tensor:
    return (vectors * values.unsqueeze(-2) @ linalg.inv(vectors)).real


class Case(NamedTuple):
    function: Callable[[torch.Tensor], Any]
    matrices: Callable[[tuple[int, ...], float], torch.Tensor] = general
    #: From the results to the tensor that is compared. Factors are multiplied out.
    compared: Callable[..., torch.Tensor] = lambda x: x


CASES = {
    "inv": Case(linalg.inv),
    "solve": Case(lambda a: linalg.solve(a, a[..., :1, :].mT)),
    "solve_triangular": Case(lambda a: linalg.solve_triangular(a, a, upper=True), definite),
    "det": Case(lambda a: linalg.det(a * 3)),
    "lu": Case(linalg.lu, compared=lambda p, lower, upper: p @ lower @ upper),
    "cholesky": Case(linalg.cholesky, definite),
    "ldl_factor": Case(linalg.ldl_factor, definite, lambda factors, pivots: factors),
    "qr": Case(linalg.qr, compared=torch.matmul),
    "eigvalsh": Case(linalg.eigvalsh, definite),
    "eigh": Case(linalg.eigh, definite, lambda values, v: _product_of_svd(v, values, v.mT)),
    "svdvals": Case(linalg.svdvals),
    "svd": Case(linalg.svd, compared=_product_of_svd),
    "pinv": Case(linalg.pinv),
    "matrix_exp": Case(lambda a: linalg.matrix_exp(a * 8)),
    "eig": Case(linalg.eig, compared=_product_of_eig),
}


class _Module(torch.nn.Module):
    def __init__(self, function: Callable[[torch.Tensor], Any]) -> None:
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, a: torch.Tensor) -> list[torch.Tensor]:
        results = self.function(a)
        return [results] if isinstance(results, torch.Tensor) else list(results)


def milliseconds(run: Callable[[], Any], budget: float = 0.1) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < budget:
        start = time.process_time()
        run()
        times.append(time.process_time() - start)
    return min(times) * 1e3


def error(case: Case, results: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    wide = [x.to(like.dtype) for x, like in zip(results, exact, strict=True)]
    actual, expected = (case.compared(*xs).reshape(len(xs[0]), -1) for xs in (wide, exact))
    return float(((actual - expected).abs().amax(1) / expected.abs().amax(1)).max())


def measure(case: Case, a: torch.Tensor) -> list[str]:
    module = _Module(case.function)
    model = onnxscript_ops.export(module, (a,), verbose=False).model
    session = runtimes.resolve().load(ir.to_proto(model), threads=1)
    feeds = {str(model.graph.inputs[0].name): a}
    exact = module(a.double())
    ours = [
        torch.view_as_complex(x) if like.is_complex() else x
        for x, like in zip(session.run(feeds), exact, strict=True)
    ]
    return [
        str(sum(1 for _ in model.graph.all_nodes())),
        f"{milliseconds(lambda: session.run(feeds)):.2f}",
        f"{milliseconds(lambda: module(a)):.2f}",
        f"{error(case, ours, exact):.0e}",
        f"{error(case, module(a), exact):.0e}",
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the function's name")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--condition", type=float, default=10.0, help="of the matrices")
    parser.add_argument("--shape", type=int, nargs=2, metavar=("BATCH", "N"))
    options = parser.parse_args()
    torch.set_num_threads(1)
    shapes = [(*options.shape, options.shape[1])] if options.shape else SHAPES

    print("| Function | Matrices | Nodes | Ours, ms | Eager, ms | Our error | Eager's error |")
    print("|---|---|--:|--:|--:|--:|--:|")
    for shape in shapes:
        for name, case in CASES.items():
            if re.search(options.only, name):
                torch.manual_seed(0)
                a = case.matrices(shape, options.condition).to(getattr(torch, options.dtype))
                cells = [
                    f"`{name}`",
                    "{} of {} × {}".format(*shape),
                    *measure(case, a.contiguous()),
                ]
                print("|", " | ".join(cells), "|", flush=True)


if __name__ == "__main__":
    main()
