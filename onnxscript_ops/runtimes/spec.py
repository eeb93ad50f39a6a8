"""From a few words on a command line to a runtime."""

from __future__ import annotations

import os
import pathlib
import shutil
import sys

from onnxscript_ops.runtimes.errors import UnavailableError
from onnxscript_ops.runtimes.runtime import Runtime

_HERE = pathlib.Path(__file__).parent


def resolve(spec: str = "onnxruntime", *, isolate: bool = False, timeout: float = 300) -> Runtime:
    """The runtime that `NAME[:PROVIDER[,OPTION=VALUE...]][@PLACE]` describes.

        onnxruntime                          the CPU provider, in this process
        onnxruntime:CUDA,device_id=1         another provider, with its options
        onnxruntime:WebGPU,driver=mesa       the WebGPU plugin, here on a software driver
        onnxruntime:OpenVINO@.venv-openvino  in another environment (a folder, or its Python)
        openvino:GPU                         OpenVINO itself, on a device; by default the CPU
        web@frontend                         onnxruntime-web under Node, installed in that folder
        reference                            onnx.reference

    `isolate` gives a runtime of this environment a process of its own too, so that a crash, or
    silence for `timeout` seconds, is an exception. Raises UnavailableError.
    """
    head, _, place = spec.partition("@")
    name, _, details = head.partition(":")
    provider, *settings = details.split(",")
    if name not in ("onnxruntime", "openvino", "web", "reference"):
        raise UnavailableError(
            f"Unknown runtime {spec!r}: use onnxruntime[:PROVIDER][@ENVIRONMENT], "
            "openvino[:DEVICE][@ENVIRONMENT], web[@FOLDER] or reference."
        )
    if details and name in ("web", "reference"):
        raise UnavailableError(f"Runtime {name} has no providers: leave out ':{details}'.")
    if not all("=" in setting for setting in settings):
        raise UnavailableError(f"Provider options in {spec!r} must be written OPTION=VALUE.")
    options = dict(setting.split("=", 1) for setting in settings)
    place = os.path.expanduser(place)
    command = None
    if name == "web":
        command = [_node(), str(_HERE / "worker.mjs"), os.path.abspath(place)]
    elif place or isolate:
        command = [_python(place) if place else sys.executable, str(_HERE / "worker.py")]
    return Runtime(name, provider or "CPU", options, command, timeout)


def _node() -> str:
    if node := shutil.which("node"):
        return node
    raise UnavailableError("Runtime web needs Node.js, and there is no 'node' on the PATH.")


def _python(place: str) -> str:
    for inside in ("", "bin/python", "Scripts/python.exe", "python.exe"):
        candidate = pathlib.Path(place, inside)
        if candidate.is_file():
            return os.path.abspath(candidate)  # not resolved: the link is what selects a venv
    raise UnavailableError(f"There is no Python environment at {place}.")
