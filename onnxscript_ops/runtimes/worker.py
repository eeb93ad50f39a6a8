"""The far side of a runtime: ONNX Runtime, OpenVINO or onnx.reference, answering requests.

Another environment's Python runs this file as a script, so it needs only numpy and the runtime,
and imports nothing of this package. `worker.mjs` speaks the same protocol.

A message is a JSON header, preceded by its length in 4 bytes, and followed by the binary blobs
whose sizes it lists. A tensor is `{"type": <ONNX element type>, "shape": [...]}` and one blob.
"""

from __future__ import annotations

import ctypes
import functools
import glob
import importlib
import importlib.util
import json
import os
import struct
import sys
import tempfile
from typing import IO, Any

import numpy as np

Message = tuple[dict[str, Any], list[Any]]

NUMPY_TYPES = {
    1: "float32",
    2: "uint8",
    3: "int8",
    4: "uint16",
    5: "int16",
    6: "int32",
    7: "int64",
    9: "bool",
    10: "float16",
    11: "float64",
    12: "uint32",
    13: "uint64",
    14: "complex64",
    15: "complex128",
}
# Types that numpy lacks travel as their bits: bfloat16 and the 8-bit floats.
BIT_TYPES = {16: "uint16", 17: "uint8", 18: "uint8", 19: "uint8", 20: "uint8"}
WEBGPU_PLUGIN = "onnxruntime_ep_webgpu"


def write_message(stream: IO[bytes], header: dict[str, Any], blobs: list[Any]) -> None:
    text = json.dumps({**header, "sizes": [len(blob) for blob in blobs]}).encode()
    for part in (struct.pack("<I", len(text)), text, *blobs):
        stream.write(part)
    stream.flush()


def read_message(stream: Any) -> Message:
    def read(size: int) -> bytearray:
        data = bytearray(size)
        if stream.readinto(data) != size:
            raise EOFError
        return data

    header = json.loads(read(struct.unpack("<I", read(4))[0]))
    return header, [read(size) for size in header["sizes"]]


def as_array(tensor: dict[str, Any], blob: Any) -> np.ndarray:
    dtype = NUMPY_TYPES.get(tensor["type"]) or BIT_TYPES[tensor["type"]]
    return np.frombuffer(blob, dtype).reshape(tensor["shape"])


def webgpu_devices(ort: Any, driver: str | None) -> list[Any]:
    """Start the WebGPU plugin. `driver` is a folder with a Vulkan loader and a software driver."""
    if driver is not None:
        drivers = glob.glob(os.path.join(glob.escape(driver), "share/vulkan/icd.d/*.json"))
        if not drivers:
            raise LookupError(f"there is no Vulkan driver in {driver}")
        os.environ["VK_ICD_FILENAMES"] = os.pathsep.join(map(os.path.abspath, drivers))
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        ctypes.CDLL(os.path.abspath(os.path.join(driver, "lib/libvulkan.so.1")))
    plugin = importlib.import_module(WEBGPU_PLUGIN)
    name = plugin.get_ep_name()
    if name not in ort.get_available_providers():
        ort.register_execution_provider_library(name, plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == name]
    if not devices:
        raise LookupError("WebGPU finds no GPU; the option driver=FOLDER names a software driver")
    return devices[:1]


class OnnxRuntime:
    """One provider of the ONNX Runtime that this Python imports."""

    def __init__(self, provider: str, options: dict[str, str]) -> None:
        import onnxruntime

        self.ort, self.options, self.version = onnxruntime, dict(options), onnxruntime.__version__
        wanted = provider.lower().removesuffix("executionprovider").replace("directml", "dml")
        #: The devices of a plugin, which is chosen by its device and not by its name.
        self.devices: list[Any] = []
        if wanted == "webgpu" and importlib.util.find_spec(WEBGPU_PLUGIN):
            self.devices = webgpu_devices(onnxruntime, self.options.pop("driver", None))
        installed = {
            name.removesuffix("ExecutionProvider").lower(): name
            for name in onnxruntime.get_available_providers()
        }
        if wanted not in installed:
            names = ", ".join(n.removesuffix("ExecutionProvider") for n in installed.values())
            raise LookupError(
                f"provider {provider} is not installed in ONNX Runtime {self.version}, "
                f"which has {names}" + "; install onnxruntime-ep-webgpu" * (wanted == "webgpu")
            )
        self.provider = installed[wanted]

    def load(self, model: str | bytes, request: dict[str, Any], profile: str = "") -> Any:
        options = self.ort.SessionOptions()
        options.intra_op_num_threads = request["threads"]
        options.log_severity_level = 4
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # share the cores
        for entry in request.get("config", {}).items():
            options.add_session_config_entry(*entry)
        if not request["optimize"]:
            options.graph_optimization_level = self.ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        if profile:
            options.enable_profiling, options.profile_file_prefix = True, profile
        providers = None if self.devices else [(self.provider, self.options)]
        if self.devices:
            options.add_provider_for_devices(self.devices, self.options)
        session = self.ort.InferenceSession(model, options, providers, enable_fallback=0)
        session.disable_fallback()
        if self.provider not in session.get_providers():
            raise RuntimeError(f"{self.provider} did not start, and the CPU took its place")
        return session

    def run(self, session: Any, tensors: list[dict[str, Any]], blobs: list[Any]) -> Message:
        arrays = [as_array(tensor, blob) for tensor, blob in zip(tensors, blobs)]
        feeds = {t["name"]: self._value(t["type"], array) for t, array in zip(tensors, arrays)}
        values = session.run_with_ort_values(None, feeds)
        if not all(value.is_tensor() and value.element_type() != 8 for value in values):
            raise TypeError("an output is not a numeric tensor")
        outputs = [{"type": value.element_type(), "shape": value.shape()} for value in values]
        return {"tensors": outputs}, [self._bytes(value) for value in values]

    def placement(self, model: str | bytes, request: dict[str, Any], blobs: list[Any]) -> Any:
        """Which provider ran each node. Only the profile says so on every version."""
        with tempfile.TemporaryDirectory() as folder:
            session = self.load(model, request, profile=os.path.join(folder, "profile"))
            try:
                self.run(session, request["tensors"], blobs)
            finally:
                path = session.end_profiling()
            with open(path, encoding="utf-8") as file:
                events = [e for e in json.load(file) if e["name"].endswith("_kernel_time")]
        return {
            event["name"].removesuffix("_kernel_time"): event["args"]["provider"]
            for event in events
        }

    def _value(self, element_type: int, array: np.ndarray) -> Any:
        if element_type in BIT_TYPES:
            return self.ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, element_type)
        return self.ort.OrtValue.ortvalue_from_numpy(array)

    def _bytes(self, value: Any) -> bytearray:
        dtype = NUMPY_TYPES.get(value.element_type()) or BIT_TYPES[value.element_type()]
        size = int(np.prod(value.shape())) * np.dtype(dtype).itemsize
        if size == 0:
            return bytearray()
        return bytearray((ctypes.c_char * size).from_address(value.data_ptr()))


class OpenVino:
    """One device of OpenVINO itself. Its graph optimizer cannot be switched off."""

    # OpenVINO's names for ONNX's element types.
    TYPES = {
        1: "f32", 2: "u8", 3: "i8", 4: "u16", 5: "i16", 6: "i32", 7: "i64", 9: "boolean", 10: "f16",
        11: "f64", 12: "u32", 13: "u64", 16: "bf16", 17: "f8e4m3", 19: "f8e5m2",
    }  # fmt: skip

    def __init__(self, provider: str, options: dict[str, str]) -> None:
        import openvino

        self.ov, self.core, self.provider = openvino, openvino.Core(), provider.upper()
        self.version = openvino.__version__.partition("-")[0]
        devices = self.core.available_devices
        if not any(self.provider in (name, name.partition(".")[0]) for name in devices):
            raise LookupError(
                f"OpenVINO {self.version} has no device {provider}, only {', '.join(devices)}"
            )
        # Left alone, it computes float32 in a narrower type wherever the processor has one.
        self.options = {"INFERENCE_PRECISION_HINT": "f32", **options}

    def load(self, model: str | bytes, request: dict[str, Any]) -> Any:
        # On one thread it swallows the errors of a dynamic graph, and returns stale results.
        threads = {"INFERENCE_NUM_THREADS": max(2, request["threads"])}
        options = (threads if self.provider == "CPU" else {}) | self.options
        read = self.core.read_model(model)
        session = functools.cache(lambda: self.core.compile_model(read, self.provider, options))
        session()
        return session

    def run(self, session: Any, tensors: list[dict[str, Any]], blobs: list[Any]) -> Message:
        try:
            return self._infer(session(), tensors, blobs)
        except RuntimeError:
            session.cache_clear()  # after an error, a compiled model gives results of wrong shapes
            raise

    def _infer(self, compiled: Any, tensors: list[dict[str, Any]], blobs: list[Any]) -> Message:
        call = compiled.create_infer_request()
        given = {tensor["name"]: (tensor, blob) for tensor, blob in zip(tensors, blobs)}
        for port in compiled.inputs:  # it has the names of all the values that are equal to it
            if not (names := port.get_names() & given.keys()):
                raise LookupError(f"input {port.get_any_name()} is missing")
            tensor, blob = given[names.pop()]
            dtype = getattr(self.ov.Type, self.TYPES[tensor["type"]])
            value = self.ov.Tensor(dtype, tensor["shape"])
            value.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(blob, np.uint8)
            call.set_tensor(port, value)
        call.infer()
        codes = {getattr(self.ov.Type, name): code for code, name in self.TYPES.items()}
        values = call.output_tensors
        outputs = [{"type": codes[v.element_type], "shape": list(v.shape)} for v in values]
        return {"tensors": outputs}, [bytearray(value.data.tobytes()) for value in values]


class Reference:
    """The evaluator that comes with `onnx`. It has no optimizer."""

    provider = "CPU"

    def __init__(self, provider: str, options: dict[str, str]) -> None:
        import onnx.reference

        self.onnx, self.version = onnx, onnx.__version__

    def load(self, model: str | bytes, request: dict[str, Any]) -> Any:
        read = self.onnx.load if isinstance(model, str) else self.onnx.load_from_string
        proto = read(model)  # type: ignore[arg-type]
        return self.onnx.reference.ReferenceEvaluator(proto)

    def run(self, session: Any, tensors: list[dict[str, Any]], blobs: list[Any]) -> Message:
        helper = self.onnx.helper
        feeds = {
            t["name"]: as_array(t, blob).view(helper.tensor_dtype_to_np_dtype(t["type"])).copy()
            for t, blob in zip(tensors, blobs)
        }
        with np.errstate(all="ignore"):
            arrays = [np.asarray(result) for result in session.run(None, feeds)]
        outputs = [
            {"type": helper.np_dtype_to_tensor_dtype(array.dtype), "shape": array.shape}
            for array in arrays
        ]
        return {"tensors": outputs}, [bytearray(array.tobytes()) for array in arrays]


class Server:
    """Answers `start`, `load`, `run`, `placement` and `drop`. A failure is `{"error": text}`."""

    def __init__(self) -> None:
        self.engine: Any = None
        self.sessions: dict[int, Any] = {}

    def answer(self, request: dict[str, Any], blobs: list[Any]) -> Message:
        try:
            for key in request.get("drop", ()):
                self.sessions.pop(key, None)
            return getattr(self, request["do"])(request, blobs)
        except Exception as error:
            return {"error": " ".join(str(error).split()) or type(error).__name__}, []

    def start(self, request: dict[str, Any], blobs: list[Any]) -> Message:
        engines = {"onnxruntime": OnnxRuntime, "openvino": OpenVino, "reference": Reference}
        self.engine = engines[request["runtime"]](request["provider"], request["options"])
        provider = self.engine.provider.removesuffix("ExecutionProvider")
        return {"version": self.engine.version, "provider": provider}, []

    def load(self, request: dict[str, Any], blobs: list[Any]) -> Message:
        model = request["path"] or bytes(blobs[0])
        self.sessions[request["session"]] = self.engine.load(model, request)
        return {}, []

    def run(self, request: dict[str, Any], blobs: list[Any]) -> Message:
        return self.engine.run(self.sessions[request["session"]], request["tensors"], blobs)

    def placement(self, request: dict[str, Any], blobs: list[Any]) -> Message:
        model = request["path"] or bytes(blobs[0])
        return {"nodes": self.engine.placement(model, request, blobs[1:])}, []

    def drop(self, request: dict[str, Any], blobs: list[Any]) -> Message:
        return {}, []


def main() -> None:
    # Runtimes print as they please, so the replies take standard output for themselves.
    replies = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    server = Server()
    while True:
        try:
            request = read_message(sys.stdin.buffer)
        except EOFError:
            return
        write_message(replies, *server.answer(*request))


if __name__ == "__main__":
    main()
