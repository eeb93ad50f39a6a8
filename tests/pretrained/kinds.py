"""What is found in each kind of checkpoint. `nox -s pretrained` runs it."""

import onnx
import onnxruntime
import pytest
import torch
import transformers
from PIL import Image
from scipy.io import wavfile
from torch.multiprocessing.reductions import StorageWeakRef

from onnxscript_ops import ExportError, export_pretrained, verify_pretrained
from onnxscript_ops.precision.goal import DEFAULT_TOLERANCES
from onnxscript_ops.pretrained import checking, checkpoint, synthetic
from tests.pretrained import checkpoints

TOKENS = ["batch_size", "sequence_length"]


def edges(path):
    graph = onnx.load(path).graph
    shapes = {x.name: x.type.tensor_type.shape.dim for x in graph.input}
    inputs = {name: [x.dim_param or x.dim_value for x in shape] for name, shape in shapes.items()}
    return inputs, [x.name for x in graph.output]


@pytest.mark.parametrize(
    "kind, name, axes, note",
    [
        ("choices", "input_ids", ["batch_size", "num_choices", "sequence_length"], ""),
        ("bare", "token_type_ids", TOKENS, "has no tokenizer"),
        ("unpadded", "input_ids", [1, "sequence_length"], "one text at a time"),
    ],
)
def test_the_inputs_are_found(tmp_path, kind, name, axes, note):
    summary = export_pretrained(checkpoints.saved(kind, tmp_path), tmp_path / "out")
    assert edges(tmp_path / "out/onnx/model.onnx")[0][name] == axes
    assert len(summary.notes) == bool(note) and note in "".join(summary.notes)


@torch.no_grad()
def test_a_model_that_changes_itself_is_a_fresh_one_at_every_size(tmp_path):
    source = checkpoints.saved("swin", tmp_path)
    export_pretrained(source, tmp_path / "out")
    session = onnxruntime.InferenceSession(tmp_path / "out/onnx/model.onnx")
    for size in [(32, 32), (72, 50), (32, 90), (64, 64)]:
        x = torch.randn(2, 3, *size)
        fresh = transformers.AutoModelForImageClassification.from_pretrained(source)
        (logits,) = session.run(None, {"pixel_values": x.numpy()})
        torch.testing.assert_close(torch.tensor(logits), fresh(x).logits, rtol=1e-4, atol=1e-4)


def test_an_output_whose_weights_are_missing_is_left_out(tmp_path):
    source = checkpoints.saved("masked", tmp_path)
    summary = export_pretrained(source, tmp_path / "out", task="feature-extraction")
    assert edges(tmp_path / "out/onnx/model.onnx")[1] == ["last_hidden_state"]
    assert "leaves out pooler_output" in summary.notes[0]


@torch.no_grad()
def test_whisper_decodes_from_the_names_alone(tmp_path):
    source = checkpoints.saved("whisper", tmp_path)
    export_pretrained(source, tmp_path / "out")
    encoder, decoder = (
        onnxruntime.InferenceSession(tmp_path / f"out/onnx/{name}.onnx")
        for name in ("encoder_model", "decoder_model_merged")
    )
    extractor = transformers.AutoFeatureExtractor.from_pretrained(tmp_path / "out")
    features = extractor(synthetic.sounds(16000)[3].numpy(), sampling_rate=16000).input_features
    feeds = {"encoder_hidden_states": encoder.run(None, {"input_features": features})[0]}
    pasts = [x.name for x in decoder.get_inputs() if x.name.startswith("past")]
    feeds |= dict.fromkeys(pasts, torch.zeros(1, 2, 0, 16).numpy())
    tokens = torch.tensor([[2, 17, 40, 9]])
    model = transformers.WhisperForConditionalGeneration.from_pretrained(source)
    expected = model(torch.tensor(features), decoder_input_ids=tokens).logits
    for token, wanted in zip(tokens.split(1, 1), expected.split(1, 1)):
        logits, *present = decoder.run(None, feeds | {"input_ids": token.numpy()})
        feeds |= zip(pasts, present)
        torch.testing.assert_close(torch.tensor(logits), wanted, rtol=1e-4, atol=1e-4)


def test_earlier_precisions_stay_unless_they_are_of_other_weights(tmp_path):
    source, out = checkpoints.saved("vit", tmp_path), tmp_path / "out"
    export_pretrained(source, out, precision=["float16", "int4"])
    (out / "README.md").write_text("mine")
    export_pretrained(source, out)
    summary = verify_pretrained(source, out)
    assert summary.ok
    assert {row.file: row.tolerance for row in summary.rows} == {
        "onnx/model_fp16.onnx": DEFAULT_TOLERANCES["float16"],
        "onnx/model_q4.onnx": DEFAULT_TOLERANCES["int4"],
        "onnx/model.onnx": 1e-4,
    }
    summary = export_pretrained(checkpoints.saved("vit", tmp_path / "other", seed=1), out)
    assert "Removed onnx/model_fp16.onnx, onnx/model_q4.onnx" in summary.notes[0]
    assert [x.name for x in (out / "onnx").iterdir()] == ["model.onnx"]
    assert (out / "README.md").read_text() == "mine"


def test_a_single_sample_of_the_users_still_gives_dynamic_axes(tmp_path):
    wavfile.write(tmp_path / "a.wav", 22050, synthetic.sounds(22050)[3].numpy())
    Image.fromarray(synthetic.images()[0].numpy()).save(tmp_path / "a.png")
    for kind, sample, name, axes in [
        ("ctc", tmp_path / "a.wav", "input_values", TOKENS),
        ("dinov2", tmp_path / "a.png", "pixel_values", ["batch_size", 3, "height", "width"]),
        ("llama", "Hi", "input_ids", TOKENS),
    ]:
        out = tmp_path / f"{kind}-out"
        source = checkpoints.saved(kind, tmp_path)
        export_pretrained(source, out, precision="int8", samples=[sample])
        assert edges(out / "onnx/model_quantized.onnx")[0][name] == axes


def test_samples_that_the_model_does_not_take_are_refused(tmp_path):
    with pytest.raises(ExportError, match="samples have texts, and ViTForImage.* takes none"):
        export_pretrained(checkpoints.saved("vit", tmp_path), tmp_path / "out", samples=["a"])


@pytest.mark.parametrize(
    "kind, precision",
    [
        ("llama", "float32"),
        ("llama", "int8"),
        *((kind, "float32") for kind in ("t5", "whisper", "llava", "tiles")),
    ],
)
def test_the_layout_of_onnxruntime_genai(tmp_path, kind, precision):
    source, out = checkpoints.saved(kind, tmp_path), tmp_path / "out"
    (row,) = export_pretrained(source, out, layout="genai", precision=precision).rows
    assert 0 < row.error < row.tolerance
    assert (out / "genai_config.json").exists() and (out / "tokenizer.json").exists()
    assert verify_pretrained(source, out).rows == [row]
    assert not verify_pretrained(checkpoints.saved(kind, tmp_path / "other", seed=1), out).ok


def test_an_encoder_decoder_in_int8(tmp_path):
    source, out = checkpoints.saved("t5", tmp_path), tmp_path / "out"
    summary = export_pretrained(source, out, precision="int8")
    assert [row.file for row in summary.rows] == [
        "onnx/encoder_model_quantized.onnx",
        "onnx/decoder_model_merged_quantized.onnx",
    ]
    assert all(1e-4 < row.error < row.tolerance for row in summary.rows)


def test_the_weights_are_let_go_before_the_runtime_loads_its_own(tmp_path, monkeypatch):
    load, check, weights, alive = checkpoint.load, checking.check, [], []

    def loading(*args):
        loaded = load(*args)
        weights.extend(StorageWeakRef(x.untyped_storage()) for x in loaded.model.parameters())
        return loaded

    def counting(*args):
        alive.append(sum(not x.expired() for x in weights))
        return check(*args)

    monkeypatch.setattr(checkpoint, "load", loading)
    monkeypatch.setattr(checking, "check", counting)
    export_pretrained(checkpoints.saved("vit", tmp_path), tmp_path / "out")
    assert weights and alive == [0]
