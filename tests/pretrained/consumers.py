"""Our folders in Transformers.js, in Chromium and in fastembed. `nox -s pretrained` runs it."""

import functools
import http.server
import json
import os
import pathlib
import queue
import shutil
import subprocess
import threading

import pytest
import torch
import transformers

from onnxscript_ops import ExportError, export_pretrained
from onnxscript_ops.pretrained import graphs, synthetic
from tests.pretrained import checkpoints

HERE = pathlib.Path(__file__).parent
LIBRARY = pathlib.Path(os.environ["ONNXSCRIPT_OPS_TRANSFORMERS_JS"])
TEXTS = ["The bridge over the river was closed on Monday, and the town was quiet.", "How long?"]
GREEDY = {"max_new_tokens": 6, "do_sample": False, "num_beams": 1}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def export(kind):
        place = tmp_path_factory.mktemp(kind)
        source = checkpoints.saved(kind, place)
        return source, export_pretrained(source, place / "out").folder

    return export


def in_node(folder, **job):
    for name in ("job.mjs", "node.mjs"):  # beside node_modules, where their imports are found
        shutil.copy(HERE / name, LIBRARY)
    job |= {"place": str(folder.parent), "name": folder.name}
    command = ["node", LIBRARY / "node.mjs"]
    ran = subprocess.run(command, input=json.dumps(job), capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-2000:]
    return json.loads(ran.stdout.splitlines()[-1])


def sent(tensors):
    return {
        name: {"type": str(x.dtype)[6:], "data": x.flatten().tolist(), "dims": x.shape}
        for name, x in tensors.items()
    }


def assert_same(answer, expected):
    actual = torch.tensor(answer["data"], dtype=expected.dtype).reshape(answer["dims"])
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def encoded(source, side="right"):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source, padding_side=side)
    return tokenizer(TEXTS, padding=True, return_tensors="pt")


@pytest.mark.parametrize(
    "kind, auto, shapes",
    [
        ("masked", "AutoModelForMaskedLM", {}),
        ("ranker", "AutoModelForSequenceClassification", {}),
        ("entailment", "AutoModelForSequenceClassification", {}),
        ("answers", "AutoModelForQuestionAnswering", {}),
        ("vit", "AutoModelForImageClassification", {"pixel_values": (4, 3, 32, 32)}),
        ("dinov2", "AutoModel", {"pixel_values": (1, 3, 56, 40)}),
        ("detr", "AutoModelForObjectDetection", {"pixel_values": (1, 3, 70, 90)}),
        ("clip", "AutoModel", {"pixel_values": (5, 3, 32, 32)}),
    ],
)
@torch.no_grad()
def test_one_call_in_node(exported, kind, auto, shapes):
    source, folder = exported(kind)
    tensors = {name: torch.randn(shape) for name, shape in shapes.items()}
    has_text = (source / "tokenizer.json").exists()
    model = getattr(transformers, auto).from_pretrained(source)
    expected = model(**tensors, **encoded(source) if has_text else {})
    answer = in_node(folder, auto=auto, texts=TEXTS if has_text else None, tensors=sent(tensors))
    assert next(iter(expected)) in answer
    for name, tensor in answer.items():
        assert_same(tensor, expected[name])


@pytest.mark.parametrize(
    "kind, auto, shapes",
    [
        ("llama", "AutoModelForCausalLM", {}),
        ("window", "AutoModelForCausalLM", {}),
        ("one_head", "AutoModelForCausalLM", {}),
        ("convolutions", "AutoModelForCausalLM", {}),
        ("mamba", "AutoModelForCausalLM", {}),
        ("t5", "AutoModelForSeq2SeqLM", {}),
        ("bart", "AutoModelForSeq2SeqLM", {}),
        ("captioner", "AutoModelForVision2Seq", {"pixel_values": (2, 3, 32, 32)}),
    ],
)
def test_generation_in_node(exported, kind, auto, shapes):
    source, folder = exported(kind)
    (architecture,) = transformers.AutoConfig.from_pretrained(source).architectures
    model = getattr(transformers, architecture).from_pretrained(source)
    side = "right" if model.config.is_encoder_decoder else "left"
    inputs = {name: torch.randn(shape) for name, shape in shapes.items()} or encoded(source, side)
    settings = GREEDY | {"eos_token_id": 399, "repetition_penalty": 5.0}  # so that tokens vary
    answer = in_node(folder, auto=auto, tensors=sent(inputs), generate=settings)
    assert_same(answer["tokens"], model.generate(**inputs, **settings))


@pytest.mark.parametrize(
    "kind, auto, shape, features",
    [
        ("llava", "AutoModelForImageTextToText", (2, 3, 32, 32), 32),
        ("tiles", "AutoModelForImageTextToText", (1, 5, 3, 32, 32), 20),
        ("voxtral", "AutoModelForAudioTextToText", (2, 8, 100), 50),
    ],
)
def test_generation_from_text_and_more_in_node(exported, kind, auto, shape, features):
    source, folder = exported(kind)
    ids = torch.tensor([[2, 30, 41, *[checkpoints.PLACEHOLDER] * features, 77, 12]])
    text, x = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}, torch.randn(shape)
    ours = theirs = {"pixel_values": x}
    if kind == "tiles":
        ours["pixel_attention_mask"] = torch.ones_like(x[:, :, 0], dtype=torch.bool)
    elif kind == "voxtral":
        ours, theirs = {"audio_values": x}, {"input_features": x}
    settings = GREEDY | {"eos_token_id": 399, "repetition_penalty": 5.0}
    model = transformers.AutoModelForMultimodalLM.from_pretrained(source)
    expected = model.generate(**text, **theirs, **settings)
    assert not torch.equal(expected, model.generate(**text, **settings))
    answer = in_node(folder, auto=auto, tensors=sent(text | ours), generate=settings)
    assert_same(answer["tokens"], expected)


def test_a_decoder_that_must_know_where_the_pictures_are_takes_text_alone(tmp_path):
    source, out = checkpoints.saved("gemma3", tmp_path), tmp_path / "out"
    with pytest.raises(ExportError, match="(?s)needs more of a prompt.*--task text-generation"):
        export_pretrained(source, out)
    export_pretrained(source, out, task="text-generation")
    inputs = encoded(source, "left")
    settings = GREEDY | {"eos_token_id": 399, "repetition_penalty": 5.0}
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    answer = in_node(out, auto="AutoModelForCausalLM", tensors=sent(inputs), generate=settings)
    assert_same(answer["tokens"], model.generate(**inputs, **settings))


@torch.no_grad()
def test_each_precision_in_node(tmp_path):
    source, dtypes = checkpoints.saved("masked", tmp_path), ["fp16", "q8", "q4"]
    summary = export_pretrained(source, tmp_path / "out", precision=["float16", "int8", "int4"])
    expected = transformers.BertForMaskedLM.from_pretrained(source)(**encoded(source)).logits
    for dtype, row in zip(dtypes, summary.rows, strict=True):
        job = {"auto": "AutoModelForMaskedLM", "texts": TEXTS, "tensors": {}, "dtype": dtype}
        actual = torch.tensor(in_node(summary.folder, **job)["logits"]["data"])
        assert (actual - expected.flatten()).norm() < row.tolerance * expected.norm()


def test_a_pipeline_reads_the_processor_and_the_tokenizer_of_a_speech_model(exported):
    source, folder = exported("ctc")
    sound = synthetic.sounds(16000)[0][:6000]
    processor = transformers.AutoProcessor.from_pretrained(source)
    model = transformers.AutoModelForCTC.from_pretrained(source)
    logits = model(**processor(sound.numpy(), sampling_rate=16000, return_tensors="pt")).logits
    (text,) = processor.batch_decode(logits.argmax(2))
    answer = in_node(folder, pipeline="automatic-speech-recognition", sound=sound.tolist())
    assert len(text) > 10
    assert answer["text"].split() == text.split()


def test_a_pipeline_reads_the_processor_of_an_image_model(exported):
    source, folder = exported("vit")
    picture = synthetic.images()[0][::7, ::9][:32, :32]
    inputs = transformers.AutoImageProcessor.from_pretrained(source)(picture, return_tensors="pt")
    logits = transformers.AutoModelForImageClassification.from_pretrained(source)(**inputs).logits
    answer = in_node(folder, pipeline="image-classification", picture=picture.flatten().tolist())
    assert answer[0]["score"] == pytest.approx(logits.softmax(1).max().item(), abs=1e-4)


@pytest.fixture
def chunked(tmp_path, monkeypatch):
    monkeypatch.setattr(graphs, "_LARGEST_SINGLE_FILE", 0)
    monkeypatch.setattr(graphs, "_LARGEST_CHUNK", 70_000)
    source = checkpoints.saved("llama", tmp_path)
    folder = export_pretrained(source, tmp_path / "site" / "out").folder
    assert (folder / "onnx/model.onnx_data_2").exists()
    inputs = encoded(source, "left")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(source).generate(**inputs, **GREEDY)
    job = {"auto": "AutoModelForCausalLM", "tensors": sent(inputs), "generate": GREEDY}
    return folder, job, tokens


def test_external_data_in_node(chunked):
    folder, job, tokens = chunked
    assert_same(in_node(folder, **job)["tokens"], tokens)


def test_external_data_in_chromium(chunked, tmp_path):
    folder, job, tokens = chunked
    browser = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert browser, "Put chromium on the PATH, or name it in the variable CHROMIUM."
    site, answers, modules = folder.parent, queue.Queue(), LIBRARY / "node_modules"
    for path in [
        HERE / "job.mjs",
        HERE / "index.html",
        modules / "@huggingface/transformers/dist/transformers.js",
        *(modules / "onnxruntime-web/dist").glob("ort-wasm-simd-threaded.asyncify.*"),
    ]:
        shutil.copy(path, site)
    (site / "job.json").write_text(json.dumps(job | {"place": "/", "name": folder.name}))

    class Handler(http.server.SimpleHTTPRequestHandler):
        def do_POST(self):
            answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_error(410)

    handler = functools.partial(Handler, directory=site)
    flags = """--headless --disable-gpu --disable-quic --no-first-run --disable-sync
        --disable-background-networking --disable-component-update""".split()
    flags += ["--no-sandbox"] * (hasattr(os, "geteuid") and os.geteuid() == 0)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = f"http://127.0.0.1:{server.server_port}/"
        with subprocess.Popen([browser, *flags, f"--user-data-dir={tmp_path}/user", page]) as run:
            try:
                answer = answers.get(timeout=300)
            finally:
                run.terminate()
                server.shutdown()
    assert "tokens" in answer, answer
    assert_same(answer["tokens"], tokens)


@torch.no_grad()
def test_fastembed(exported):
    source, folder = exported("sentences")
    command = [os.environ["ONNXSCRIPT_OPS_FASTEMBED"], "-I", HERE / "embed.py", folder, *TEXTS]
    ran = subprocess.run(command, capture_output=True, text=True)
    assert ran.returncode == 0, ran.stderr[-2000:]
    inputs = encoded(source)
    tokens = transformers.AutoModel.from_pretrained(source)(**inputs).last_hidden_state
    means = [row[mask.bool()].mean(0) for row, mask in zip(tokens, inputs["attention_mask"])]
    torch.testing.assert_close(torch.tensor(json.loads(ran.stdout)), torch.stack(means))
