"""Runs model.onnx on inputs.npz and compares with expected.npz. case.json has the versions.

Needs numpy and the runtime. The exit status is 0 if they agree. `--unoptimized` switches the
graph optimizer off.
"""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import pathlib
import sys
from typing import Any

import numpy as np

HERE = pathlib.Path(__file__).parent
CASE = json.loads((HERE / "case.json").read_text(encoding="utf-8"))
BFLOAT16 = 16  # stored as float32; the 8-bit floats, from 17 up, are stored as their bits


def add_webgpu_plugin(ort: Any, options: Any) -> None:
    import onnxruntime_ep_webgpu as plugin

    settings = dict(CASE["provider_options"])
    driver = pathlib.Path(settings.pop("driver", "")).absolute()
    if drivers := list(driver.glob("share/vulkan/icd.d/*.json")):
        print("on the software driver in", driver)
        os.environ["VK_ICD_FILENAMES"] = os.pathsep.join(map(str, drivers))
        os.environ["ORT_WEBGPU_EP_ALLOW_SOFTWARE_ADAPTER"] = "1"
        ctypes.CDLL(str(driver / "lib/libvulkan.so.1"))
    ort.register_execution_provider_library(plugin.get_ep_name(), plugin.get_library_path())
    devices = [device for device in ort.get_ep_devices() if device.ep_name == plugin.get_ep_name()]
    if not devices:
        sys.exit("WebGPU finds no GPU here")
    options.add_provider_for_devices(devices[:1], settings)


def run_onnxruntime(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    import onnxruntime as ort

    print("onnxruntime", ort.__version__, "here; reported on", CASE["platform"]["version"])
    options = ort.SessionOptions()
    options.intra_op_num_threads = CASE["threads"]
    for entry in CASE["session_config"].items():
        options.add_session_config_entry(*entry)
    if "--unoptimized" in sys.argv:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    provider = CASE["platform"]["provider"] + "ExecutionProvider"
    is_plugin = provider.startswith("WebGpu") and importlib.util.find_spec("onnxruntime_ep_webgpu")
    if is_plugin:
        add_webgpu_plugin(ort, options)
    providers = None if is_plugin else [(provider, CASE["provider_options"])]
    session = ort.InferenceSession(str(HERE / "model.onnx"), options, providers)
    if provider not in session.get_providers():
        sys.exit(f"{provider} is not available here")

    def to_value(array: np.ndarray, code: int) -> Any:
        if code == BFLOAT16:
            array = np.array(array.view(np.uint32) >> 16, np.uint16)
        if code >= BFLOAT16:
            return ort.OrtValue.ortvalue_from_numpy_with_onnx_type(array, code)
        return ort.OrtValue.ortvalue_from_numpy(array)

    def to_array(value: Any) -> np.ndarray:
        if value.element_type() < BFLOAT16:
            return value.numpy().copy()
        wide = value.element_type() == BFLOAT16
        data = ctypes.string_at(value.data_ptr(), int(np.prod(value.shape())) * (1 + wide))
        bits = np.frombuffer(data, np.uint16 if wide else np.uint8)
        array = (bits.astype(np.uint32) << 16).view(np.float32) if wide else bits
        return array.reshape(value.shape())

    feeds = {name: to_value(a, CASE["inputs"][name]["type"]) for name, a in inputs.items()}
    return [to_array(value) for value in session.run_with_ort_values(None, feeds)]


def run_openvino(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    import openvino as ov

    print("OpenVINO", ov.__version__, "here; reported on", CASE["platform"]["version"])
    options = {"INFERENCE_PRECISION_HINT": "f32", **CASE["provider_options"]}
    model = ov.Core().compile_model(HERE / "model.onnx", CASE["platform"]["provider"], options)
    call = model.create_infer_request()
    for port in model.inputs:
        name = (port.get_names() & inputs.keys()).pop()
        array, tensor = inputs[name], ov.Tensor(port.get_element_type(), inputs[name].shape)
        if CASE["inputs"][name]["type"] == BFLOAT16:
            array = np.array(array.view(np.uint32) >> 16, np.uint16)
        tensor.data.reshape(-1).view(np.uint8)[:] = np.frombuffer(array.tobytes(), np.uint8)
        call.set_tensor(port, tensor)
    call.infer()

    def to_array(tensor: Any) -> np.ndarray:
        if tensor.element_type == ov.Type.bf16:
            return (tensor.data.view(np.uint16).astype(np.uint32) << 16).view(np.float32)
        return tensor.data.copy()

    return [to_array(tensor) for tensor in call.output_tensors]


def run_reference(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
    import onnx.reference

    print("onnx", onnx.__version__, "here; reported on", CASE["platform"]["version"])
    dtype = onnx.helper.tensor_dtype_to_np_dtype
    feeds = {name: a.astype(dtype(CASE["inputs"][name]["type"])) for name, a in inputs.items()}
    results = onnx.reference.ReferenceEvaluator(str(HERE / "model.onnx")).run(None, feeds)
    arrays = [np.asarray(result) for result in results]
    return [a.astype(np.float32) if a.dtype.name == "bfloat16" else a for a in arrays]


def complaint(actual: np.ndarray, expected: np.ndarray, rtol: float, atol: float) -> str:
    if (actual.dtype, actual.shape) != (expected.dtype, expected.shape):
        return f"{actual.dtype}{actual.shape}, expected {expected.dtype}{expected.shape}"
    wrong = actual != expected
    if expected.dtype.kind == "f":
        wrong = ~np.isclose(actual.astype(float), expected.astype(float), rtol, atol, True)
    if not wrong.any():
        return ""
    first = f"first {actual[wrong][0]}, expected {expected[wrong][0]}"
    return f"{wrong.sum()} of {wrong.size} elements differ: {first}"


def main() -> int:
    others = {"openvino": run_openvino, "reference": run_reference}
    run = others.get(CASE["platform"]["runtime"], run_onnxruntime)
    results = run(dict(np.load(HERE / "inputs.npz")))
    expected = np.load(HERE / "expected.npz")
    status = 0
    for (name, bounds), actual in zip(CASE["outputs"].items(), results):
        text = complaint(actual, expected[name], bounds["rtol"], bounds["atol"])
        print(f"{name}: {text or 'agrees'}")
        status |= bool(text)
    return status


if __name__ == "__main__":
    sys.exit(main())
