"""Runs in a consumer's own environment: consumer.py KIND FOLDER. Prints a verdict for each model.

A model `<case>.<mode>.<exporter>.onnx` is held against `<case>.<feed>.npz`.
"""

from __future__ import annotations

import json
import multiprocessing
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

Run = Callable[[dict[str, Any]], list[Any]]
PATIENCE_SECONDS = 60


def onnx_runtime(path: str, provider: str = "CPUExecutionProvider") -> Run:
    import onnxruntime

    session = onnxruntime.InferenceSession(path, providers=[provider])
    if provider not in session.get_providers():
        raise RuntimeError(f"{provider} was dropped")
    return lambda feeds: session.run(None, feeds)


def openvino(path: str) -> Run:
    import openvino

    compiled = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return lambda feeds: list(compiled(list(feeds.values())).to_tuple())


def tract(path: str) -> Run:
    import tract

    runnable = tract.onnx().load(path).into_model().into_runnable()
    return lambda feeds: [x.to_numpy() for x in runnable.run(list(feeds.values()))]


def opencv(path: str) -> Run:
    import cv2

    net = cv2.dnn.readNetFromONNX(path)

    def run(feeds: dict[str, Any]) -> list[Any]:
        for name, x in feeds.items():
            net.setInput(x, name)
        return net.forward(net.getUnconnectedOutLayersNames())

    return run


def quant_pre_process(path: str) -> Run:
    from onnxruntime import quantization

    quantization.quant_pre_process(path, "prepared.onnx")
    return onnx_runtime("prepared.onnx")


def tensorrt_rules(path: str) -> Run:
    """Not TensorRT, but the restrictions that its parser states."""
    import onnx_ir as ir

    for node in ir.load(path).graph.all_nodes():
        if any(x.dtype in (ir.DataType.UINT8, ir.DataType.DOUBLE) for x in node.outputs):
            raise ValueError(f"{node.op_type} gives uint8 or float64")
        count = ir.convenience.get_const_tensor(node.inputs[1]) if node.op_type == "TopK" else None
        if count is not None and count.numpy().item() >= 3840:
            raise ValueError("TopK of 3,840 elements or more")
    return onnx_runtime(path)


LOADERS: dict[str, Callable[[str], Run]] = {
    "ort-1.17": onnx_runtime,
    "ort-1.23": onnx_runtime,
    "ort-openvino": lambda path: onnx_runtime(path, "OpenVINOExecutionProvider"),
    "openvino": openvino,
    "tract": tract,
    "opencv": opencv,
    "quant_pre_process": quant_pre_process,
    "tensorrt-rules": tensorrt_rules,
}


def verdict(kind: str, path: Path) -> tuple[str, str]:
    signal.alarm(PATIENCE_SECONDS)
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    case, mode, _ = path.stem.split(".")
    try:
        run = LOADERS[kind](str(path))
        for feed in range(2 if mode == "dynamic" else 1):
            arrays = np.load(path.with_name(f"{case}.{feed}.npz"))
            results = run({name: arrays[name] for name in arrays if name.startswith("i")})
            expected = [arrays[name] for name in arrays if name.startswith("o")]
            for got, want in zip(results, expected, strict=True):
                if got.shape != want.shape or not np.allclose(got, want, rtol=1e-3, atol=2e-4):
                    return "wrong", f"on feed {feed}"
    except BaseException as error:  # a panic in Rust is no Exception
        return "fails", " ".join(str(error).split("Stack backtrace")[0].split())[-200:]
    return "ok", ""


def isolated(kind: str, path: Path) -> tuple[str, str]:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        try:
            return pool.submit(verdict, kind, path).result()
        except BrokenExecutor:
            return "fails", "it crashed or hung"


if __name__ == "__main__":
    models = sorted(Path(sys.argv[2]).resolve().glob("*.onnx"))
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)  # tools leave files behind
        print(json.dumps({path.stem: isolated(sys.argv[1], path) for path in models}))
