"""How export grows: its time with a decoder's depth, and its memory with a model's weights."""

from __future__ import annotations

import resource
import sys
import tempfile
import time
from pathlib import Path

import torch
import transformers

import onnxscript_ops
from benchmarks.case import Case, Function, apart, load, quieten

LAYERS, WIDTH = 48, 4096  # 3.2 GB of float32


def warm_up() -> None:
    quieten()
    onnxscript_ops.export(Function(torch.relu), torch.ones(2), dynamic_shapes=(({0: "n"},),))


def decoder_seconds(layers: int) -> float:
    warm_up()
    config = transformers.LlamaConfig(
        num_hidden_layers=layers,
        hidden_size=64,
        intermediate_size=128,
        vocab_size=100,
        num_attention_heads=4,
        num_key_value_heads=2,
        use_cache=False,
    )
    decoder = transformers.LlamaForCausalLM(config).eval()
    ids = torch.randint(100, (2, 8))
    start = time.process_time()
    onnxscript_ops.export(decoder, ids, dynamic_shapes=({0: "batch", 1: "length"},), verbose=False)
    return time.process_time() - start


def peak_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )


def large_model() -> tuple[int, float]:
    """The weights' bytes, and the peak memory of making, exporting and saving them over that."""
    warm_up()
    imports = peak_bytes()
    model = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH) for _ in range(LAYERS))).eval()
    weights = sum(parameter.nbytes for parameter in model.parameters())
    case = Case(model, (torch.randn(1, 2, WIDTH),))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "large.onnx")
        onnxscript_ops.export(model, case.args, path, verbose=False)
        peak = peak_bytes() - imports
        case.check(load(str(path)))
    return weights, peak / weights


def main() -> None:
    shallow, deep = apart(decoder_seconds, 3), apart(decoder_seconds, 30)
    print(f"3 layers: {shallow:.1f} s; 30 layers: {deep:.1f} s, {deep / shallow:.1f} times as long")
    weights, ratio = apart(large_model)
    print(f"{weights / 1e9:.1f} GB of weights: saved, loaded and right, at {ratio:.2f} times that")


if __name__ == "__main__":
    main()
