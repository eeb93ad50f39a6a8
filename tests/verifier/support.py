"""Models with a fault in the middle, and runtimes with a fault of a known kind."""

import os
import sys

import onnx
import pytest
import torch
import torch.nn.functional as F

from onnxscript_ops import runtimes

BATCH = ({0: torch.export.Dim.DYNAMIC},)


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.eval()

    def forward(self, x):
        return self.function(x)


class Deep(torch.nn.Module):
    """Residual layers, three ONNX nodes each, around `middle`."""

    def __init__(self, middle, depth=34):
        super().__init__()
        torch.manual_seed(0)
        self.layers = torch.nn.ModuleList(torch.nn.Linear(32, 32) for _ in range(depth))
        self.middle = middle if isinstance(middle, torch.nn.Module) else Function(middle)
        self.eval()

    def forward(self, x):
        for position, layer in enumerate(self.layers):
            if position == len(self.layers) // 2:
                x = self.middle(x)
            x = x + torch.tanh(layer(x))
        return x


class NormAtLargeMean(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.LayerNorm(32)

    def forward(self, x):
        return self.norm(x + 1000)


def pool_with_divisor(x):
    return F.avg_pool2d(x[None, None], 3, 1, 1, divisor_override=4)[0, 0]


def float16_square(x):
    return (x.half() * x.half()).float() / 4


def sample(*shape):
    return torch.randn(shape or (4, 32), generator=torch.Generator().manual_seed(1))


def stock(model, *args, **options):
    return torch.onnx.export(model, args or (sample(),), verbose=False, **options)


def parse(text, opset=18):
    return onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": {opset}]> {text}')


def chain(*op_types):
    """x through each one-input operator in turn."""
    names = ["x", *(f"v{i}" for i in range(1, len(op_types))), "y"]
    body = " ".join(f"{b} = {op}({a})" for op, a, b in zip(op_types, names, names[1:]))
    return parse(f"g (float[N, 8] x) => (float[N, 8] y) {{ {body} }}")


def op_types(culprit):
    return [node.op_type for node in culprit.nodes]


class Tampered(runtimes.Runtime):
    """ONNX Runtime in this process, after `tamper(graph, optimize)` has had its way."""

    def __init__(self, tamper):
        super().__init__("onnxruntime")
        self.tamper = tamper

    def load(self, model, *, optimize=True, threads=1):
        is_proto = isinstance(model, onnx.ModelProto)
        model = onnx.load_from_string(model.SerializeToString()) if is_proto else onnx.load(model)
        self.tamper(model.graph, optimize)
        return super().load(model, optimize=optimize, threads=threads)


def with_wrong_kernel(op_type, does):
    def tamper(graph, optimize):
        for node in graph.node:
            node.op_type = does if node.op_type == op_type else node.op_type

    return Tampered(tamper)


def with_wrong_fusion(*pattern):
    """Fuses a run of operators into nonsense, unless a value inside it is an output."""

    def tamper(graph, optimize):
        producer = {node.output[0]: node for node in graph.node}
        exposed = {value.name for value in graph.output}
        for last in graph.node if optimize else ():
            run = [last]
            while len(run) < len(pattern) and run[0].input and run[0].input[0] not in exposed:
                if run[0].input[0] not in producer:
                    break
                run.insert(0, producer[run[0].input[0]])
            if tuple(node.op_type for node in run) == pattern:
                last.op_type = "Softsign"

    return Tampered(tamper)


def breaking_environment(folder, op_type, statement):
    """A spec for a Python whose ONNX Runtime executes `statement` on running `op_type`."""
    if os.name != "posix":
        pytest.skip("the mock Python is a script with a #! line")
    python = folder / "python"
    python.write_text(f"""#!{sys.executable}
import os, runpy, sys, time, onnxruntime

class Session(onnxruntime.InferenceSession):
    def __init__(self, model, *args, **kwargs):
        super().__init__(model, *args, **kwargs)
        data = open(model, "rb").read() if isinstance(model, str) else model
        self.doomed = b"{op_type}" in data

    def run_with_ort_values(self, *args):
        if self.doomed:
            {statement}
        return super().run_with_ort_values(*args)

onnxruntime.InferenceSession = Session
runpy.run_path(sys.argv[1], run_name="__main__")
""")
    python.chmod(0o755)
    return f"onnxruntime@{python}"
