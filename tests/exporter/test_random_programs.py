"""Seeded random programs, for the faults that hide where operators and passes meet.

`RANDOM_PROGRAMS=2000 pytest tests/exporter/test_random_programs.py` runs it long.
"""

import os
import random

import pytest
import torch
from parameterized import parameterized

from tests import support

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "40"))
DTYPES = "float32 float32 float64 float16 bfloat16 int64 int32 int16 int8 uint8 bool".split()
# Every step is exact or correctly rounded, so results must be equal to the last bit.
VIEWS = [
    "{a}.transpose(0, -1)", "{a}.reshape(-1)", "{a}[None]", "{a}[..., None]", "{a}[1:]", "{a}[::2]",
    "{a}[..., :-1]", "{a}[0]", "{a}[..., -1]", "{a}.flatten(-2)", "{a}.diagonal()", "{a}.detach()",
    "{a}.contiguous()", "{a}.movedim(0, -1)", "{a}.to({dtype})", "{a}.to({dtype})",
]  # fmt: skip
VALUES = [
    "{a} + {b}", "{a} - {b}", "{a} * {b}", "{a} + {number}", "{a} * {number}", "{number} - {a}",
    "{a} / 4", "{a} // 2", "{a} % 3", "-{a}", "{a}.abs()", "{a}.relu()", "{a}.sign()",
    "{a}.floor()",
    "{a}.round()", "{a} > {b}", "{a} == {b}", "{a} <= {number}", "{a} & {b}", "{a} ^ {b}", "~{a}",
    "torch.maximum({a}, {b})", "{a}.clamp(1, 3)", "torch.where({a} > 1, {a}, {b})", "{a}.clone()",
    "{a}.masked_fill({b} > 1, 2)", "{a} * x.shape[0]", "{a} + {b}.numel()", "{a}.flip(0)",
    "{a}.roll(1, -1)", "torch.cat([{a}, {b}])", "torch.stack([{a}, {b}], -1)", "{a}.tril()",
    "{a}.amax(0)", "{a}.argmin(-1)", "{a}.any(0)", "{a}.long().sum(-1)", "{a}.int().cumsum(0)",
    "{a}.sort(dim=0, stable=True)[1]", "torch.ones_like({a})", "torch.arange({a}.shape[0])",
    "torch.full((4,), {number})", "{a}.expand(2, *{a}.shape).clone()", "{a}[[0, -1]]",
    "torch.nn.functional.pad({a}, (1, 0), value=1)", "{a}.repeat_interleave(2, 0)",
]  # fmt: skip
WRITES = [
    "{a}.add_({number})", "{a}.mul_({b}.clone())", "{a}.copy_({b}.clone())", "{a}.zero_()",
    "{a}[0].fill_(3)", "{a}[..., 1:].neg_()", "{a}.masked_fill_({b} > 1, 1)", "{a}.clamp_(min=1)",
]  # fmt: skip
FIRST_LINES = ["v0 = x.clone()", "v1 = y.clone()"]


def feed(rows, dtypes, seed):
    generator = torch.Generator().manual_seed(seed)
    draws = 6 * torch.rand(2, rows, 4, generator=generator)
    signed = [draw if dtype == torch.uint8 else draw - 3 for draw, dtype in zip(draws, dtypes)]
    return tuple(draw.to(dtype) for draw, dtype in zip(signed, dtypes))


def compiled(lines):
    results = ", ".join(f"v{index}" for index in range(len(lines)))
    scope = {"torch": torch}
    exec("\n    ".join(["def program(x, y):", *lines, f"return {results}"]), scope)
    return scope["program"]


def is_well_defined(line, lines, feeds):
    """PyTorch runs it on every feed, without a cast that C++ leaves undefined."""
    try:
        runs = [compiled([*lines, line])(*args) for args in feeds]
    except (RuntimeError, IndexError, TypeError, ValueError, NotImplementedError):
        return False
    floats = [x.double() for run in runs for x in run if x.is_floating_point()]
    unsigned = any(x.dtype == torch.uint8 for x in runs[0]) and "copy_" in line or "uint8" in line
    return all((x.abs() < 120).all() and not (unsigned and (x < 0).any()) for x in floats)


def random_program(chance, feeds):
    lines = list(FIRST_LINES)
    while len(lines) < 14:
        a, b = (f"v{chance.randrange(len(lines))}" for _ in range(2))
        step = chance.choice(chance.choice([VIEWS, VALUES, VALUES, WRITES]))
        number, dtype = chance.choice([1, 2, 3, 0.5, -1.5, True]), chance.choice(DTYPES)
        line = f"v{len(lines)} = " + step.format(a=a, b=b, number=number, dtype=f"torch.{dtype}")
        if is_well_defined(line, lines, feeds):
            lines.append(line)
    return lines


def serves(program, args):
    """Whether the sizes meet what PyTorch assumed when it captured the program."""
    try:
        program.exported_program.module()(*support.cloned(args))
    except (AssertionError, RuntimeError):
        return False
    return True


@parameterized.expand([(seed,) for seed in range(COUNT)])
def test_a_random_program_gives_pytorchs_results(seed):
    chance = random.Random(seed)
    dtypes = [getattr(torch, chance.choice(DTYPES)) for _ in range(2)]
    feeds = [feed(rows, dtypes, seed) for rows in (3, 6, 2)]
    lines = random_program(chance, feeds)
    model, opset = compiled(lines), chance.choice([14, 18, 20, 23])
    dynamic = [{0: torch.export.Dim.AUTO}] * 2 if seed % 2 else None
    for optimize in (True, False):
        try:
            options = {"dynamic": dynamic, "optimize": optimize, "opset_version": opset}
            program = support.export(model, *feeds[0], **options)
            for args in [feeds[0], *(a for a in feeds[1:] if dynamic and serves(program, a))]:
                expected = support.as_onnx(model(*args))
                torch.testing.assert_close(support.run(program, *args), expected, **support.EXACT)
        except Exception as error:
            pytest.fail("\n".join([f"{dtypes}, {options}", *lines, str(error)]), pytrace=False)
