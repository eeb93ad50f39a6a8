"""Seeded random programs that compute with sizes, branch, loop, leave early and have side effects.

Each is traced at sizes that include 1 and equal pairs, and replayed at others. It must give
PyTorch's results or stop at a check, and its export must leave its globals, its cache, its file and
PyTorch's settings as they were. `RANDOM_PROGRAMS=2000 pytest <this file>` runs it long.
"""

import contextlib
import importlib.util
import os
import random
import tempfile
import warnings
from pathlib import Path

import pytest
import torch
from parameterized import parameterized

import onnxscript_ops
from tests import support

COUNT = int(os.environ.get("RANDOM_PROGRAMS", "30"))
EXAMPLES = [(1, 1), (1, 4), (4, 1), (2, 2), (3, 3), (6, 6), (5, 2), (4, 7)]
SIZES = [
    "a.shape[0]", "b.size(0)", "len(a)", "x.shape[0]", "y.shape[0]", "n", "n", "b.numel()",
    "int({size} / 2)", "{size} // 3", "{size} % 3", "({size} + {size})", "min({size}, 3)",
    "max({size}, {size})", "math.ceil({size} / 4)", "int({size} ** 0.5)",
    "(len(a) - len(b)) ** 2", "abs({size} - 4)",
    "int((a > 0).sum())", "state.count", "2",
]  # fmt: skip
TESTS = [
    "{size} > 2", "{size} == 1", "{size} % 2", "{size} == {size}", "{size} < {size}",
    "a.shape == b.shape", "a.sum() > 0", "(b < -2).any()", "total[0].item() > 1", "not {test}",
    "({test} and {test})", "({test} or {test})", "{size} in (2, 3)", "state.flag",
    "a is b", "a is not first", "state.flag is False", "isinstance({size}, int)",
    "type(a) is torch.Tensor", "type({size}) is float", "a.t().is_contiguous()",
]  # fmt: skip
# The numbers stay small and whole, so that results and decisions are exact.
STATEMENTS = [
    "a = (a + {size}) % 7 - 3", "b = -b.flip(0)", "a = a[: {size} + 1]", "b = b[{size} // 2 :]",
    "a = torch.cat([a, b])[:12]", "a, b = b, a", "b = a[::2].clone()", "a = a + b", "a = a * 1",
    "a = a.t().reshape(-1, 3)", "b = F.pad(b, (0, 0, {size} % 2, 0))", "a = a[a[:, 0] > -2]",
    "b = b.t().contiguous().t()", "a = a.repeat(2, 1)[1:9]", "b = torch.ones({size} % 5, 3)",
    "a = (a @ b.t())[:, :1].expand(-1, 3) % 5", "n = {size} % 9", "n += 1",
    "a = b if {test} else a",
    "total = total + a.sum(0)", "total += b.sum(0) * ({size} % 4)", "total[{size} % 3] = n",
    "a.neg_()", "b[:1] = 2", "a[-1] = b[0]", "state.count += 1", "state.flag = bool({test})",
    "state.memory = a.sum(0)", "total = total - state.memory", "rows.append(b.sum(0))",
    "assert {test} or {test} or {test}", "b = a.split(2)[0]", "a = a.squeeze(0).reshape(-1, 3)",
    "state.name = 'other'", "total = total + len(state.name)", "kept.append(a[0] * 1)",
    "kept.append(total * 1)", "n = len(kept)", "total = total + sum(kept)",
    "total = total * (1, -1, 0)[{size} % 3]", "a = torch.cat([-piece for piece in a.split(2)])",
    "first = a", "b = a", "options.gain = {size} % 3", "total = total * options.gain",
    "n = next(steps) % 9", "n = generator.randint(0, 8)", "queue.append(n)", "n = len(queue) % 9",
    "table[{size} % 2] += 1", "n = table[0] % 9", "(left if {test} else right).append(1)",
    "n = len(left) % 9", "n = len(str({size}))", "LOG.debug(str({size}))",
    "LOG.debug('%d' % {size})",
    "TALLY['writes'] += 1", "SEEN.append(b * 1)", "n = TALLY['writes'] % 9", "total += MASK(3)",
    "if b.sum() > 1e6: torch.save(b, FILE)", "if a.sum() > 1e6: FILE.unlink()",
    "if len(a) > 1000: sys.exit(1)", "if len(b) > 1000: os.rename(FILE, FILE.with_suffix('.old'))",
    "if len(a) > 1000: torch.set_default_dtype(torch.float64)", "a[:, :2].contiguous().neg_()",
    "a[:3].t().contiguous().neg_()",
]  # fmt: skip
BLOCKS = [
    "if {test}:", "if {test}:", "if {test}:", "for _ in range({size} % 4):", "for _ in range(2):",
    "for row in b.clone():", "while fuel > 0 and {test}:", "with torch.no_grad():",
    "try:", "with contextlib.suppress(IndexError):",
]  # fmt: skip
RESULTS = "return a * 1, b * 1, -total, torch.stack(rows + kept), torch.tensor([n, state.count])"
HEAD = """
import argparse, collections, contextlib, functools, itertools, logging, math, os, pathlib
import random, sys, types, torch, torch.nn.functional as F

FILE, LOG = pathlib.Path(__file__).with_suffix(".kept"), logging.getLogger(__name__)
FILE.write_text("as it was")
SEEN, TALLY, MASK = [], dict(writes=0), functools.cache(lambda n: torch.arange(n) % 2)

def program(x, y):
    a, b, total, n, fuel, rows = x.clone(), y.clone(), torch.zeros(3), 2, 3, [x.sum(0)]
    state = types.SimpleNamespace(count=0, flag=False, name="a", memory=torch.ones(3))
    kept, first, left, right, table, queue = [], a, [], [], [0, 0], collections.deque()
    options, steps, generator = argparse.Namespace(gain=1), itertools.count(), random.Random()
    generator.seed(0)
"""


def spelled(chance, template, depth=2):
    while "{" in template:
        start, end = template.index("{"), template.index("}") + 1
        choices = SIZES if template[start:end] == "{size}" else TESTS
        choices = choices if depth else [choice for choice in choices if "{" not in choice]
        part = spelled(chance, chance.choice(choices), max(depth - 1, 0))
        template = template[:start] + part + template[end:]
    return template


def block(chance, depth, in_loop, deepest):
    lines = []
    for _ in range(chance.randint(1, deepest + 1) if depth else chance.randint(2, 3 * deepest)):
        if depth == deepest or chance.random() < 0.6:
            lines.append(spelled(chance, chance.choice(STATEMENTS)))
            continue
        head = spelled(chance, chance.choice(BLOCKS))
        body = block(chance, depth + 1, in_loop or head.startswith(("for", "while")), deepest)
        if head.startswith("while"):
            body = ["fuel -= 1", *body]
        elif head.startswith("if") and chance.random() < 0.35:
            body.append(chance.choice([RESULTS, *["break", "continue"] * in_loop]))
        lines += [head, *(f"    {line}" for line in body)]
        if head == "try:":
            other = block(chance, depth + 1, in_loop, deepest)
            lines += [
                "except (AssertionError, IndexError, RuntimeError):",
                *(f"    {x}" for x in other),
            ]
        if head.startswith("if") and chance.random() < 0.4:
            other = block(chance, depth + 1, in_loop, deepest)
            lines += ["else:", *(f"    {line}" for line in other)]
    return lines


def imported(source, path):
    path.write_text(source, encoding="utf-8")
    spec = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module.program


@contextlib.contextmanager
def as_it_was(model):
    """Each call is a first call."""
    try:
        yield
    finally:
        model.__globals__["SEEN"].clear()
        model.__globals__["TALLY"]["writes"] = 0


def surroundings(model):
    held = model.__globals__
    mask, files = held["MASK"](3), held["FILE"].parent.glob(held["FILE"].stem + ".[ko]*")
    settings = torch.get_default_dtype(), torch.is_grad_enabled(), random.getstate()
    contents = {file.name: file.read_bytes() for file in files}
    return len(held["SEEN"]), dict(held["TALLY"]), type(mask), mask.tolist(), contents, settings


def outcome(model, sizes, seed):
    """The inputs, and PyTorch's results unless it raises."""
    generator = torch.Generator().manual_seed(seed)
    args = [torch.randint(-3, 4, (n, 3), generator=generator).float() for n in sizes]
    try:
        with as_it_was(model):
            return args, list(model(*support.cloned(args)))
    except (AssertionError, IndexError, RuntimeError, TypeError):  # the last: int(complex)
        return args, None


def run_program(seed, folder):
    """Returns "equal", "stopped" if it was so at some sizes, or "refused"."""
    chance, expected = random.Random(seed), None
    while expected is None:
        lines = block(chance, 0, False, deepest=2 if seed % 5 == 0 else 1)
        source = HEAD + "".join(f"    {x}\n" for x in [*lines, RESULTS])
        model = imported(source, folder / f"program_{chance.randrange(10**9)}.py")
        example, expected = outcome(model, chance.choice(EXAMPLES), seed)
    before = surroundings(model)
    model.__globals__["MASK"].cache_clear()
    try:
        with warnings.catch_warnings(action="ignore"):
            axes = [{0: support.DYNAMIC}] * 2
            program = support.export(model, *example, dynamic=axes, state=False)
    except onnxscript_ops.ExportError as error:
        assert "is to be dynamic" in str(error), f"{source}\n{error}"
        return "refused"
    finally:
        assert surroundings(model) == before, source
    verdict, session = "equal", support.loaded(program)
    others = [*EXAMPLES, *((chance.randint(0, 9), chance.randint(1, 9)) for _ in range(8))]
    trials = [(example, expected), *(outcome(model, sizes, i) for i, sizes in enumerate(others))]
    for args, expected in (trial for trial in trials if trial[1] is not None):
        try:
            torch.testing.assert_close(session(*args), expected, **support.EXACT)
        except Exception as error:
            is_warned_of = any(not entry.raises for entry in program.assumptions)
            if args is example or "assumption" not in str(error) or not is_warned_of:
                sizes = [[len(x) for x in each] for each in (example, args)]
                pytest.fail(f"{source}\ntraced and run at {sizes}: {error}", pytrace=False)
            verdict = "stopped"
    return verdict


@parameterized.expand([(first,) for first in range(0, COUNT, 10)])
def test_equal_or_stopped(first):
    with tempfile.TemporaryDirectory() as folder:
        verdicts = [run_program(seed, Path(folder)) for seed in range(first, first + 10)]
    print(*verdicts)
    assert verdicts.count("equal") >= 3  # a graph that always stopped would not do
