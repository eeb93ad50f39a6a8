"""Time single operators at a realistic size beside PyTorch eager, the slowest first.

Most inputs have a million elements. Shapes are static, and both sides use one thread.
"""

from __future__ import annotations

import argparse
import functools
import re
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch

import onnxscript_ops
from benchmarks.case import feed, load, quieten
from onnxscript_ops.registry import registered

#: The first calls pay for fresh pages, which would make eager seem ten times slower.
ROUNDS, ROUND_SECONDS = 8, 0.01
INPUTS = {
    "x": lambda: torch.rand(1024, 1024) + 0.01,
    "y": lambda: torch.rand(1024, 1024) + 0.01,
    "n": lambda: torch.randint(1, 1000, (1024, 1024)),
    "mask": lambda: torch.rand(1024, 1024) > 0.5,
    "rows": lambda: torch.randint(1024, (1024,)),
    "image": lambda: torch.randn(4, 64, 64, 64),
    "kernel": lambda: torch.randn(64, 64, 3, 3),
    "grid": lambda: torch.rand(4, 64, 64, 2) * 2 - 1,
    "points": lambda: torch.randn(512, 64),
}
#: Calls that take more than one or two float tensors. The elementwise rest is found by its tag.
CALLS = """x.sum(1); x.sum(0); x.mean(); x.amax(1); x.argmax(1); x.max(1); x.var(1); x.prod(1);
x.norm(dim=1); x.logsumexp(1); mask.any(1); n.sum(1); x.softmax(1); x.softmax(0); x.log_softmax(1);
x.cumsum(1); x.cumprod(1); x.cummax(1); x.logcumsumexp(1); x.sort(1); x.topk(10); x.median(1);
x.kthvalue(5); n.mode(1); x.quantile(0.3, 1); torch.bucketize(x, y[0].sort()[0]); n.unique();
x.histc(100, 0, 1); n.flatten().bincount(); mask.nonzero(); x[mask]; x[rows]; x[:, rows];
x.gather(1, n); x.scatter(1, n, y); x.scatter_add(1, n, y); x.scatter_reduce(1, n, y, "amax");
x.index_add(0, rows, y); x.index_copy(0, rows, y); x.index_put((rows,), y, accumulate=True);
x.masked_fill(mask, 0); x.masked_scatter(mask, y); torch.where(mask, x, y); x.clamp(0.2, 0.8);
x.tril(); x.flip(1); x.roll(3, 1); x.t().contiguous(); torch.cat([x, y], 1); x.repeat(2, 1);
torch.stack([x, y], -1); x.repeat_interleave(2, 1); F.pad(image, (1, 1, 1, 1), "reflect"); n // 7;
n % 7; n & 7; n << 2; n ** 2; x ** 2; x ** 0.5; x ** 1.7; x @ y; F.embedding(rows, x);
F.one_hot(rows, 1024); F.layer_norm(x, [1024]); F.group_norm(image, 8); F.instance_norm(image);
F.glu(x); F.normalize(x); F.cross_entropy(x, rows); F.mse_loss(x, y); F.cosine_similarity(x, y);
torch.cdist(points, points); torch.cdist(points, points, 1); F.conv2d(image, kernel, padding=1);
F.conv_transpose2d(image, kernel); F.max_pool2d(image, 3, 2, 1); F.avg_pool2d(image, 3, 2, 1);
F.max_pool2d(image, 2, return_indices=True); F.adaptive_avg_pool2d(image, 7);
F.adaptive_max_pool2d(image, 7); F.interpolate(image, scale_factor=2); F.pixel_shuffle(image, 2);
F.interpolate(image, scale_factor=2, mode="bilinear"); F.interpolate(image, 100, mode="bicubic");
F.interpolate(image, 24, mode="bilinear", antialias=True); F.unfold(image, 3);
F.grid_sample(image, grid, align_corners=False); torch.fft.rfft(x); torch.fft.fft2(image)"""


def elementwise_calls() -> list[str]:
    """Every translated pointwise overload that needs just one or two tensors."""
    calls = []
    for op in registered():
        required = [str(a.type) for a in op._schema.arguments if not a.has_default_value()]
        if torch.Tag.pointwise in op.tags and required in (["Tensor"], ["Tensor", "Tensor"]):
            calls.append(f"torch.ops.{op}({', '.join('xy'[: len(required)])})")
    return calls


def best_time(run: Callable[[], Any]) -> float:
    times = []
    for _ in range(ROUNDS):
        calls, start = 0, time.process_time()
        while (elapsed := time.process_time() - start) < ROUND_SECONDS:
            run()
            calls += 1
        times.append(elapsed / calls)
    return min(times)


def timed(call: str) -> tuple[float, float] | None:
    """Seconds for our graph and for PyTorch, or None if PyTorch has no such call on floats."""
    names = [name for name in INPUTS if re.search(rf"(?<![.\w]){name}\b", call)]
    function = eval(
        f"lambda {', '.join(names)}: {call}", {"torch": torch, "F": torch.nn.functional}
    )
    args = tuple(INPUTS[name]() for name in names)
    try:
        function(*args)
    except (RuntimeError, NotImplementedError):
        return None
    program = onnxscript_ops.export(function, args, verbose=False)
    session = load(program.model_proto.SerializeToString())
    ours = functools.partial(session.run, None, feed(session, args))
    return best_time(ours), best_time(functools.partial(function, *args))


def report(only: str) -> None:
    """Print a row for each call that matches the regular expression."""
    quieten()
    torch.manual_seed(0)
    calls = [call.strip() for call in CALLS.split(";")] + elementwise_calls()
    rows = [(call, *times) for call in calls if re.search(only, call) and (times := timed(call))]
    print("call", "ours_ms", "eager_ms", "vs_eager", sep="\t")
    for call, ours, eager in sorted(rows, key=lambda row: row[2] / row[1]):
        figures = f"{ours * 1e3:.2f}\t{eager * 1e3:.2f}\t{eager / ours:.2f}"
        print(call.removeprefix("torch.ops."), figures, sep="\t")
    gain = statistics.median(eager / ours for _, ours, eager in rows)
    print(f"# median of {len(rows)}", "", "", f"{gain:.2f}", sep="\t")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--only", default="", help="a regular expression on the call")
    report(parser.parse_args().only)
