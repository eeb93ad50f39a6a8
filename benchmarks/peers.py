"""Our graphs beside the fastest others: hand-written and published ones, and our float ones.

A figure is a gain in CPU time on one thread, or in what its label says, so above 1 is better. A
wrong graph is not timed.
"""

from __future__ import annotations

import copy
import functools
import json
import pydoc_data.topics
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import torch
import transformers

import onnxscript_ops
from benchmarks.case import Wrapped, feed, load, quieten
from benchmarks.cases import models

Rows = Iterator[tuple[str, float]]

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = " ".join(pydoc_data.topics.topics["execmodel"].split())
SESSIONS, ROUNDS = 3, 8


def seconds(job: Callable[[], Any]) -> float:
    start = time.thread_time()
    job()
    return time.thread_time() - start


def gain(theirs: Callable[[], Any], ours: Callable[[], Any], rounds: int) -> list[float]:
    """Ratios of times that were taken in turns, so that each pair met the same load."""
    return [seconds(theirs) / seconds(ours) for _ in range(rounds)]


def graph_gain(graphs: Sequence[str | bytes], args: Sequence[torch.Tensor], calls: int) -> float:
    """Of the second graph over the first."""

    def repeated(graph: str | bytes) -> Callable[[], Any]:
        session = load(graph)
        inputs = feed(session, args[: len(session.get_inputs())])
        session.run(None, inputs)
        return lambda: [session.run(None, inputs) for _ in range(calls)]

    ratios = (gain(*map(repeated, graphs), ROUNDS) for _ in range(SESSIONS))
    return statistics.median(ratio for some in ratios for ratio in some)


def exported(model: torch.nn.Module, args: tuple[Any, ...], shapes: Any, **options: Any) -> bytes:
    program = onnxscript_ops.export(model, args, dynamic_shapes=shapes, verbose=False, **options)
    return program.model_proto.SerializeToString()


def error_of(graph: str | bytes, model: Any, args: Sequence[torch.Tensor]) -> float:
    """The error's norm, as a share of the result's."""
    session = load(graph)
    with torch.no_grad():
        expected = model(*args)
    error = (torch.from_numpy(session.run(None, feed(session, args))[0]) - expected).norm()
    return (error / expected.norm()).item()


def assert_near(graph: str | bytes, model: Any, args: Sequence[torch.Tensor], share: float) -> None:
    assert (error := error_of(graph, model, args)) <= share, f"an error of {error:.2g}"


def _minilm() -> tuple[torch.nn.Module, tuple[Any, ...], Any]:
    def call(model: Any, ids: Any, mask: Any, kinds: Any) -> torch.Tensor:
        return model(ids, attention_mask=mask, token_type_ids=kinds).last_hidden_state

    bert = transformers.AutoModel.from_pretrained(MINILM)
    return Wrapped(bert, call), _sentences(2, 24), ((models.BATCH_SEQ,) * 3,)


def _sentences(batch: int, length: int) -> tuple[torch.Tensor, ...]:
    ids = models.tokens(batch, length)
    return ids, models.padding(batch, length), torch.zeros_like(ids)


def _at_two_sizes(label: str, graphs: Sequence[str | bytes]) -> Rows:
    for batch, length, calls in ((1, 16, 20), (8, 128, 1)):
        yield f"{label}, {batch} x {length}", graph_gain(graphs, _sentences(batch, length), calls)


def peer_minilm() -> Rows:
    model, args, shapes = _minilm()
    published = huggingface_hub.hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    graphs = [published, exported(model, args, shapes)]
    for graph in graphs:
        assert_near(graph, model, _sentences(3, 17), 1e-4)
    yield from _at_two_sizes("MiniLM over Xenova's graph", graphs)


def peer_minilm_int8() -> Rows:
    model, args, shapes = _minilm()
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    graphs = [exported(x, args, shapes) for x in (model, quantized)]
    assert_near(graphs[1], quantized, _sentences(3, 17), 0.2)
    yield from _at_two_sizes("MiniLM, quantize_dynamic over float32", graphs)


def _text(start: int, rows: int, length: int) -> tuple[torch.Tensor, ...]:
    """A padded batch of passages of up to `length` words."""
    words = TEXT.split()[start:]
    texts = [" ".join(words[row * length :][: length - 2 * row]) for row in range(rows)]
    batch = transformers.AutoTokenizer.from_pretrained(MINILM)(texts, padding=True)
    return tuple(torch.tensor(batch[x]) for x in ("input_ids", "attention_mask", "token_type_ids"))


def peer_minilm_precision() -> Rows:
    """Our tolerance is half of the better peer's error on the samples. Other text is judged."""
    from onnxruntime.quantization import quantize_dynamic

    model, args, shapes = _minilm()
    samples, unseen = [_text(0, 2, 24), _text(100, 2, 40)], [_text(300, 4, 30), _text(500, 1, 12)]
    with tempfile.TemporaryDirectory() as place:
        floats, integers = Path(place, "float32.onnx"), Path(place, "int8.onnx")
        floats.write_bytes(exported(model, args, shapes))
        quantize_dynamic(floats, integers)
        peers = {"ONNX Runtime's": integers.read_bytes()}
    quantized = torch.ao.quantization.quantize_dynamic(model, {torch.nn.Linear})
    peers["PyTorch's"] = exported(quantized, args, shapes)
    tolerance = (
        min(max(error_of(x, model, sample) for sample in samples) for x in peers.values()) / 2
    )
    ours = exported(
        model, samples[0], shapes, precision="int8", samples=samples, tolerance=tolerance
    )
    for whose, theirs in peers.items():
        label = f"MiniLM, int8 over {whose} quantize_dynamic"
        gains = (error_of(theirs, model, x) / error_of(ours, model, x) for x in unseen)
        yield f"{label}, error", min(gains)
        yield from _at_two_sizes(label, [theirs, ours])


def peer_resnet50_int8() -> Rows:
    from torchao.quantization.pt2e import quantize_pt2e
    from torchao.quantization.pt2e.quantizer import x86_inductor_quantizer as x86

    case = models.case_resnet50()
    captured = torch.export.export(
        copy.deepcopy(case.model), case.args, dynamic_shapes=case.dynamic_shapes
    )
    config = x86.get_default_x86_inductor_quantization_config()
    quantizer = x86.X86InductorQuantizer().set_global(config)
    observed = quantize_pt2e.prepare_pt2e(captured.module(), quantizer)
    observed(*case.args)
    quantized = quantize_pt2e.convert_pt2e(observed)
    graphs = [
        exported(case.model, case.args, case.dynamic_shapes),
        exported(quantized, case.args, ({0: models.DYN},)),
    ]
    assert_near(graphs[1], quantized, case.args, 0.2)
    yield "ResNet-50, static pt2e over float32", graph_gain(graphs, case.more_args[0], 1)


def _built(precision: str, folder: Path) -> Path:
    """The folder that onnxruntime-genai's model builder writes."""
    command = [sys.executable, "-m", "onnxruntime_genai.models.builder", "-m", SMOLLM2, "-e", "cpu"]
    places = ["-o", folder, "-c", huggingface_hub.constants.HF_HUB_CACHE]
    options = ["-p", precision, "--extra_options", "hf_token=false"]
    subprocess.run([*command, *places, *options], check=True, capture_output=True)
    return folder


class Chat:
    """A folder in onnxruntime-genai, on one thread."""

    def __init__(self, folder: Path) -> None:
        import onnxruntime_genai

        self.genai, config = onnxruntime_genai, onnxruntime_genai.Config(str(folder))
        threads = {"session_options": {"intra_op_num_threads": 1}}
        config.overlay(json.dumps({"model": {"decoder": threads}}))
        self.model = self.genai.Model(config)
        self.size = sum(file.stat().st_size for file in folder.glob("*.onnx*"))

    def prompt(self, ids: np.ndarray) -> None:
        settings = self.genai.GeneratorParams(self.model)
        settings.set_search_options(min_length=len(ids) + 128, max_length=len(ids) + 128)
        self.generator = self.genai.Generator(self.model, settings)
        self.generator.append_tokens(ids)

    def decode(self) -> None:
        for _ in range(5):
            self.generator.generate_next_token()

    def loss(self, ids: np.ndarray) -> float:
        """The mean negative log-likelihood of the tokens after the first 32."""
        self.prompt(ids[:32])
        losses = []
        for token in ids[32:]:
            logits = torch.from_numpy(self.generator.get_logits()).flatten()
            losses.append(-logits.log_softmax(0)[token].item())
            self.generator.append_tokens([token])
        return statistics.mean(losses)


def peer_smollm2() -> Rows:
    ids = np.array(transformers.AutoTokenizer.from_pretrained(SMOLLM2)(TEXT).input_ids, np.int32)
    for precision, slack in (("fp32", 1.0001), ("int4", 1.03)):
        label = f"SmolLM2 {precision} over the builder"
        with tempfile.TemporaryDirectory() as place:
            theirs = Chat(_built(precision, Path(place, "theirs")))
            model = transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32)
            narrow = {"precision": "int4", "tolerance": 1.0} if precision == "int4" else {}
            folder = Path(place, "ours")
            ours = Chat(
                onnxscript_ops.export_for_generation(model, folder, verbose=False, **narrow)
            )
            assert ours.loss(ids[:128]) <= slack * theirs.loss(ids[:128]), "our loss is higher"
            for length in (128, 1024):
                prompts = (functools.partial(x.prompt, ids[:length]) for x in (theirs, ours))
                yield f"{label}, prompt of {length}", statistics.median(gain(*prompts, 3))
                decoding = gain(theirs.decode, ours.decode, 20)
                yield f"{label}, decoding after {length}", statistics.median(decoding)
            yield f"{label}, size of the files", theirs.size / ours.size


def rows(peer: Callable[[], Rows]) -> list[tuple[str, float]]:
    quieten()
    transformers.logging.disable_progress_bar()
    torch.manual_seed(0)
    return list(peer())
