"""Export a pretrained sentence encoder, and print its error against PyTorch at another size."""

import transformers

import onnxscript_ops

NAME = "sentence-transformers/all-MiniLM-L6-v2"
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
model = transformers.AutoModel.from_pretrained(NAME).eval()


def encode(*sentences):
    tokens = tokenizer(list(sentences), padding=True, return_tensors="pt")
    return {name: tokens[name] for name in ("input_ids", "attention_mask")}


axes = {0: "batch", 1: "length"}
program = onnxscript_ops.export(
    model,
    f="minilm.onnx",
    kwargs=encode("An example.", "Another, longer example."),
    dynamic_shapes={"input_ids": axes, "attention_mask": axes},
    output_names=["tokens", "pooled"],
)

inputs = encode("One.", "Two sentences are not enough.", "So here is a third, the longest of them.")
error = (program(**inputs)[0] - model(**inputs).last_hidden_state).abs().max()
print(f"Wrote minilm.onnx. Largest error against PyTorch: {error:.1e}")
