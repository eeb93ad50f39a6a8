"""Libraries that call torch.onnx.export themselves. `nox -s patched` runs this."""

import os

os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", HF_HUB_OFFLINE="1")

import lightning
import onnxruntime
import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close
from transformers.exporters import OnnxConfig, OnnxExporter

import onnxscript_ops


def run(path, **inputs):
    session = onnxruntime.InferenceSession(path)
    assert session.get_modelmeta().producer_name == "onnxscript_ops"
    feed = {name: x.numpy() for name, x in inputs.items()}
    return [torch.from_numpy(x) for x in session.run(None, feed)]


@pytest.mark.parametrize(
    "options",
    [{"dynamic": True}, {"nms": True}, {"nms": True, "dynamic": True, "batch": 2}],
    ids=str,
)
def test_ultralytics(options, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("YOLO_CONFIG_DIR", str(tmp_path))
    import ultralytics

    torch.manual_seed(0)
    yolo = ultralytics.YOLO("yolo11n.yaml")
    for module in yolo.model.modules():  # real statistics, or the output would ignore the input
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    yolo.model.train()(torch.rand(8, 3, 96, 96))
    for head in yolo.model.model[-1].cv3:
        nn.init.constant_(head[-1].bias, -2)
    exported = []

    def noting(model, *args, **kwargs):
        exported.append(model.eval())
        return export(model, *args, **kwargs)

    with onnxscript_ops.patched(), monkeypatch.context() as patch:
        export = torch.onnx.export
        patch.setattr(torch.onnx, "export", noting)
        path = yolo.export(format="onnx", imgsz=64, simplify=False, max_det=5, **options)
    images = torch.rand(2, 3, 96, 128) if options.get("dynamic") else torch.rand(1, 3, 64, 64)
    with torch.no_grad():
        expected = exported[0](images)
    assert expected.any()
    assert_close(run(path, images=images)[0], expected, rtol=1e-2, atol=1e-2)


@pytest.mark.parametrize("dynamo", [True, False])
def test_lightning(dynamo, tmp_path):
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.GELU())
            self.example_input_array = torch.randn(2, 4)

        def forward(self, x):
            return self.layers(x)

    model, x, path = Model().train(not dynamo), torch.randn(5, 4), tmp_path / "m.onnx"
    with onnxscript_ops.patched():
        model.to_onnx(path, input_names=["x"], dynamic_axes={"x": {0: "batch"}}, dynamo=dynamo)
    assert_close(run(path, x=x)[0], model.eval()(x))


@pytest.mark.parametrize("family", ["Bert", "Llama"])
def test_transformers(family, tmp_path):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "vocab_size": 32, "num_hidden_layers": 1}
    config = getattr(transformers, f"{family}Config")(
        **sizes, num_attention_heads=2, use_cache=False
    )
    model = transformers.AutoModel.from_config(config).eval()
    with onnxscript_ops.patched():
        example = {"input_ids": torch.randint(32, (2, 5))}
        OnnxExporter().export(model, example, OnnxConfig(dynamic=True)).save_pretrained(tmp_path)
    ids = torch.randint(32, (3, 7))
    (path,) = tmp_path.glob("*.onnx")
    assert_close(run(path, input_ids=ids)[0], model(ids)[0], rtol=1e-4, atol=1e-4)
