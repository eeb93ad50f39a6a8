"""Seeded random programs, for the faults that hide where operators and passes meet.

`RANDOM_PROGRAMS=2000 pytest tests/exporter/test_random_programs.py` runs it long.
"""

import os
import random
import tempfile
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

from tests import support
from tests.capture.test_random_control_flow import imported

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


# Each is where a write goes along one axis, and then places of the same length to read from.
# `{n}` is the axis's size, and `{t}` the counter of a loop over it.
PLACES = [
    [":"], [":"], ["0", "-1", "1"], ["2", "0"], ["-1", "-2"], ["1:", ":-1"], [":-2", "2:"],
    [":2", "-2:"], ["1:3"], ["2:5"], ["1:-1", "2:"], ["3:"], ["::2"], ["1::2", ":-1:2"], ["2::3"],
    ["1::3"], ["2::2"], [": {n} // 2"], ["{n} // 2 :"], ["{n} // 3 : {n} // 2"], ["4:2"],
]  # fmt: skip
LOOPS = {
    "range({n})": [
        ["{t}", "{t} - 1", "{n} - 1 - {t}", "0"], ["{t}", "{t} - 1"], ["{t} - 1", "{t}"],
        ["-{t} - 1"], ["{t} : {t} + 1"], ["{t} : {t} + 3"], ["2 * {t} : 2 * {t} + 2"], ["{t} % 2"],
        [":{t}"], ["{t} + 1 : {t} + 5"],
    ],
    "range(2, {n})": [
        ["{t}", "{t} - 1", "{t} - 2", "{t} - 3"], ["{t}", "{t} - 1", "{t} - 2"],
        ["{t} - 1", "{t}", "{t} - 2"], ["{t} : {t} + 1", "{t} - 2 : {t} - 1"],
        ["{t} - 2 : {t}", "{t} - 1 : {t} + 1"],
    ],
    "reversed(range({n} - 2))": [
        ["{t}", "{t} + 1", "{t} + 2", "{t} - 1"], ["{t}", "{t} + 1", "{t} + 2"],
        ["{t} + 1", "{t}", "{t} + 2"],
    ],
    "range(0, {n}, 3)": [
        ["{t} : {t} + 3"], ["{t} : {t} + 2"], ["{t} : {t} + 4"], ["{t} : {t} + 7"],
        ["{t}", "{t} - 1"],
    ],
    "range({n} // 2)": [["2 * {t}", "2 * {t} + 1"], ["2 * {t} + 1", "2 * {t}"], ["{t}", "{t} + 1"]],
}  # fmt: skip
# The numbers stay small and whole, so that results are exact.
FILLS = [
    "{a}[{to}] = {k}", "{a}[{to}] = x[{source}]", "{a}[{to}] += x[{source}]", "{a}[{to}] += {k}",
    "{a}[{to}] += x[{to}] * {k}",
    "{a}[{to}] = {b}[{source}].clone()",
    "{a}[{to}] = {b}[{source}].sum() % 7", "total = total + {a}[{source}].sum()",
    "{a}[{to}] = x[{source}] + x[0].sum() % 3", "{a}[{to}][x[{to}] > 0] = {k}",
]  # fmt: skip
RECURRENCES = [
    "{a}[{to}] = ({a}[{source}] + x[{to}]) % 7", "{a}[{to}] += x[{to}]",
    "{a}[{to}] = ({a}[{source}] - 2 * {a}[{other}] + x[{to}]) % 7",
]  # fmt: skip
JOINS = [
    "c = torch.cat([c, x[{to}]], {axis})", "c = torch.cat([c, x[{to}], -x[{to}]], {axis})",
    "c = torch.cat([c, x[{to}] + c[{before} -2:].sum({axis}, keepdim=True) % 5], {axis})",
    "c = torch.cat([c, (x[{to}] + c[{before} -1:]) % 5], {axis})",
    "c = torch.cat([c, x[{to}] * c.shape[{axis}]], {axis})",
]  # fmt: skip
STARTS = ["x.clone()", "torch.zeros_like(x)", "x.new_full(x.shape, 2)"]


def filling(chance, places, buffer):
    """One statement. `places` has, for the axes that it names, those to choose from."""
    chosen = [chance.choice(places.get(axis, PLACES)) for axis in range(3)]

    def subscript(pick):
        return ", ".join(pick(x).format(n=f"x.shape[{a}]", t=f"t{a}") for a, x in enumerate(chosen))

    to, source, other = map(subscript, [lambda x: x[0], chance.choice, chance.choice])
    names = {"a": buffer, "b": chance.choice("ab"), "k": chance.randint(1, 5)}
    fills = FILLS + RECURRENCES * (1 + 2 * (len(places) > 1))
    return chance.choice(fills).format(to=to, source=source, other=other, **names)


def looping(chance, joined_axis):
    """A loop over one axis, or two in one another. Most of their writes take whole slices."""
    axes = chance.choice([[joined_axis]] * 2 + [chance.sample(range(3), count) for count in (1, 2)])
    lines = []
    places = {axis: [[":"]] for axis in range(3) if chance.random() < 0.8}
    for depth, axis in enumerate(axes):
        head, places[axis] = chance.choice(list(LOOPS.items()))
        lines.append("    " * depth + f"for t{axis} in {head.format(n=f'x.shape[{axis}]')}:")
    body = [filling(chance, places, buffer) for buffer in chance.choice(["a", "ab", "ba", "aa"])]
    if axes == [joined_axis]:
        before = ":, " * joined_axis
        to = f"{before}t{joined_axis} : t{joined_axis} + {chance.choice([1, 1, 3])}"
        body.append(chance.choice(JOINS).format(to=to, before=before, axis=joined_axis))
    return lines + ["    " * len(axes) + line for line in body]


def writing_program(chance, has_loops):
    axis, everywhere = chance.randrange(3), {chance.randrange(3): [[":"]]}
    lines = [f"a, b, total = {chance.choice(STARTS)}, {chance.choice(STARTS)}, x.new_zeros(())"]
    heads = [f"x[{':, ' * axis}:{length}]" for length in (0, 2)]
    lines.append(f"c = {chance.choice([*heads, f'x.sum({axis}, keepdim=True)'])}")
    for _ in range(chance.randint(0, 1) if has_loops else chance.randint(3, 9)):
        lines.append(filling(chance, everywhere, chance.choice("aaab")))
    lines += looping(chance, axis) if has_loops else []
    body = [*lines, "return a, b, c * 1, total"]
    return "import torch\ndef program(x):\n" + "".join(f"    {line}\n" for line in body)


def outcome(model, shape):
    """An input and PyTorch's results, unless it raises."""
    x = torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(0)).float()
    try:
        return x, list(model(x))
    except (IndexError, RuntimeError):
        return None


@parameterized.expand([(seed,) for seed in range(COUNT // 6)])
def test_random_writes_give_pytorchs_results_at_any_size(seed):
    chance, has_loops, first = random.Random(seed), seed % 2, None
    example = [chance.choice([5, 6, 8]) for _ in range(3)]
    dynamic = [axis for axis in range(3) if chance.random() < (0.85 if has_loops else 0.3)]
    shapes = [
        [chance.choice([0, 1, 2, 3, 4, 7, 9]) if a in dynamic else n for a, n in enumerate(example)]
        for _ in range(30)
    ]
    with tempfile.TemporaryDirectory() as folder:
        while first is None:
            source = writing_program(chance, has_loops)
            model = imported(source, Path(folder, f"program_{chance.randrange(10**9)}.py"))
            first = outcome(model, example)
        axes = [dict.fromkeys(dynamic, support.DYNAMIC)]
        session = support.loaded(support.export(model, first[0], dynamic=axes))
    for x, expected in filter(None, [first, *(outcome(model, shape) for shape in shapes)]):
        try:
            torch.testing.assert_close(session(x), expected, **support.EXACT)
        except Exception as error:
            pytest.fail(f"{source}\ntraced at {example}, run at {x.shape}: {error}", pytrace=False)
