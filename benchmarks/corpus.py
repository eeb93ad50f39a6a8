"""Export modules that other people wrote: `generated/` in jansel/pytorch-jit-paritybench.

Each `test_*.py` there ends with a list TESTCASES, whose entries are a module's class, a function
that gives its arguments, one that gives its inputs, and whether TorchScript can script it. Every
axis that PyTorch lets vary is dynamic, and the graph is run at other sizes, batch 1 among them.

This runs strangers' code. Files that mention the shell, the network or deleting are left out, but
run it without a network all the same, as under `unshare -n`.
"""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib
import re
import sys
import tempfile
import types
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks import verdicts
from benchmarks.case import Case
from benchmarks.resizing import at_every_size

UNSAFE = re.compile(
    r"os\.system|subprocess|rmtree|os\.remove|os\.unlink|urlopen|urlretrieve|requests\.|socket"
    r"|load_url|from_url|torch\.hub|from_pretrained|pretrained=True"
)
ENTRY = re.compile(r"^    \((\w+),$.*?^     (True|False)\),$", re.MULTILINE | re.DOTALL)
#: What most of the files import. It is imported once, before the processes are forked.
COMMON = """_paritybench_helpers matplotlib.pyplot pandas scipy.io scipy.ndimage scipy.signal
scipy.stats torch.utils.cpp_extension torchvision""".split()


def modules(folder: Path, only_hard: bool) -> Iterator[tuple[str, verdicts.Build]]:
    for file in sorted(folder.glob("test_*.py")):
        text = file.read_text(errors="replace")
        if UNSAFE.search(text):
            continue
        for index, (name, scripts) in enumerate(ENTRY.findall(text.rpartition("TESTCASES = [")[2])):
            if not (only_hard and scripts == "True"):
                project = file.stem.removeprefix("test_")
                yield f"{project}:{name}", functools.partial(build, file, index)


def build(file: Path, index: int) -> Case:
    module = sys.modules[file.stem] = types.ModuleType(file.stem)
    module.__file__ = str(file)
    for statement in ast.parse(file.read_text()).body:
        with contextlib.suppress(Exception):  # many import what they never use
            code = compile(ast.Module([statement], []), file, "exec", dont_inherit=True)
            exec(code, vars(module))
    kind, arguments, inputs, _ = module.TESTCASES[index]
    torch.manual_seed(0)
    (positional, named), (args, kwargs) = arguments(), inputs()
    model = kind(*positional, **named)
    model.eval()
    assert not kwargs, "other inputs"
    return at_every_size(model, tuple(args))


def _small_network() -> Case:
    layers = torch.nn.Conv2d(4, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.ReLU()
    return at_every_size(torch.nn.Sequential(*layers).eval(), (torch.rand(4, 4, 4, 4),))


def main() -> None:
    parser = verdicts.sweep_parser("benchmarks.corpus", __doc__)
    parser.add_argument("folder", type=Path, help="`generated/`, in a whole checkout")
    parser.add_argument("--hard", action="store_true", help="only what TorchScript cannot script")
    options = parser.parse_args()
    folder = options.folder.resolve()
    if not (models := dict(modules(folder, options.hard))):
        parser.error(f"{folder} has no test_*.py with a list TESTCASES")
    sys.path[:0] = [str(folder), str(folder.parent)]
    for name in COMMON:
        importlib.import_module(name)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):  # some write files
        verdicts.sweep(models, options, first=_small_network)


if __name__ == "__main__":
    main()
