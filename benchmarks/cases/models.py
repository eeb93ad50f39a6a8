"""Pretrained models as they are deployed: dynamic shapes, plain tensors in and out."""

import torch
import transformers
from torch.export import Dim
from transformers.audio_utils import mel_filter_bank

from benchmarks.case import Case, Wrapped

DYN = Dim.DYNAMIC
BATCH_SEQ = {0: DYN, 1: DYN}


def pretrained(auto, name, call, feeds, shapes, tolerance=1e-3):
    """A case traced with the first feed; `shapes` has one entry per argument."""
    model = Wrapped(auto.from_pretrained(name, dtype=torch.float32), call)
    return Case(model, feeds[0], feeds[1:], (shapes,), rtol=tolerance, atol=tolerance)


def tokens(batch, length):
    return torch.randint(1000, 20000, (batch, length))


def padding(batch, length):
    """An attention mask whose last row is padded by a quarter, unless it is the only row."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    if batch > 1:
        mask[-1, length - length // 4 :] = 0
    return mask


def case_minilm():
    """Sentence embeddings: BERT encoder, masked mean pooling, L2 normalisation."""

    def call(model, ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        weight = mask.unsqueeze(-1).to(hidden.dtype)
        pooled = (hidden * weight).sum(1) / weight.sum(1).clamp(min=1e-9)
        return torch.nn.functional.normalize(pooled, dim=1)

    feeds = [(tokens(*size), padding(*size)) for size in [(2, 128), (1, 19)]]
    name = "sentence-transformers/all-MiniLM-L6-v2"
    return pretrained(transformers.AutoModel, name, call, feeds, (BATCH_SEQ, BATCH_SEQ), 1e-4)


def case_distilgpt2():
    """Next-token logits of a prompt, without a cache."""

    def call(model, ids, mask):
        return model(input_ids=ids, attention_mask=mask, use_cache=False, logits_to_keep=1).logits

    feeds = [(tokens(*size), padding(*size)) for size in [(2, 48), (1, 13)]]
    auto = transformers.AutoModelForCausalLM
    return pretrained(auto, "distilbert/distilgpt2", call, feeds, (BATCH_SEQ, BATCH_SEQ))


def case_smollm2_decode():
    """One decoding step of a Llama-style model (GQA, RoPE, RMSNorm) with its KV cache."""

    def call(model, ids, mask, *past):
        cache = transformers.DynamicCache(config=model.config)
        for layer in range(len(past) // 2):
            cache.update(past[2 * layer], past[2 * layer + 1], layer)
        logits = model(input_ids=ids, attention_mask=mask, cache=cache).logits
        return logits, *(t for layer in cache.layers for t in (layer.keys, layer.values))

    def feed(batch, length):
        past = [0.5 * torch.randn(batch, 3, length, 64) for _ in range(60)]
        return tokens(batch, 1), torch.ones(batch, length + 1, dtype=torch.int64), *past

    shapes = ({0: DYN}, BATCH_SEQ, *[{0: DYN, 2: DYN}] * 60)
    auto, name = transformers.AutoModelForCausalLM, "HuggingFaceTB/SmolLM2-135M-Instruct"
    return pretrained(auto, name, call, [feed(2, 255), feed(1, 37)], shapes, 5e-3)


def case_t5_small():
    """Encoder and teacher-forced decoder with relative position biases."""

    def call(model, ids, mask, target):
        return model(ids, attention_mask=mask, decoder_input_ids=target, use_cache=False).logits

    feeds = [(tokens(b, n), padding(b, n), tokens(b, m)) for b, n, m in [(2, 64, 12), (1, 21, 5)]]
    auto = transformers.AutoModelForSeq2SeqLM
    case = pretrained(auto, "google-t5/t5-small", call, feeds, (BATCH_SEQ,) * 3)
    case.model.requires_grad_(False)  # with trainable weights the stock exporter fails
    return case


def case_resnet50():
    """Image classification with a dynamic batch."""
    feeds = [(torch.randn(batch, 3, 224, 224),) for batch in (2, 1)]
    auto = transformers.AutoModelForImageClassification
    return pretrained(auto, "microsoft/resnet-50", lambda m, x: m(x).logits, feeds, ({0: DYN},))


def case_dinov2_small():
    """Vision transformer whose position embeddings are resized (bicubic) to any image size."""

    def call(model, pixels):
        return model(pixels).last_hidden_state

    feeds = [(torch.randn(2, 3, 168, 224),), (torch.randn(1, 3, 126, 98),)]
    shapes = ({0: DYN, 2: DYN, 3: DYN},)
    return pretrained(transformers.AutoModel, "facebook/dinov2-small", call, feeds, shapes)


def case_whisper_tiny():
    """Raw audio to logits: padding to 30 s, torch.stft log-mel front end, encoder, decoder."""
    bank = mel_filter_bank(201, 80, 0.0, 8000.0, 16000, norm="slaney", mel_scale="slaney")
    filters = torch.from_numpy(bank).float().T.contiguous()

    def call(model, audio, ids):
        audio = torch.nn.functional.pad(audio, (0, 480000 - audio.shape[1]))
        spectrum = torch.stft(audio, 400, 160, window=torch.hann_window(400), return_complex=True)
        mel = (filters @ spectrum[..., :-1].abs() ** 2).clamp(min=1e-10).log10()
        mel = (torch.maximum(mel, mel.amax((1, 2), keepdim=True) - 8) + 4) / 4
        return model(input_features=mel, decoder_input_ids=ids, use_cache=False).logits

    feeds = [(0.1 * torch.randn(b, n), tokens(b, m)) for b, n, m in [(2, 80000, 8), (1, 33333, 3)]]
    auto = transformers.AutoModelForSpeechSeq2Seq
    return pretrained(auto, "openai/whisper-tiny", call, feeds, (BATCH_SEQ, BATCH_SEQ), 5e-3)


def case_wav2vec2():
    """CTC logits from raw audio: strided convolutions, group norm, weight-normed convolution."""
    feeds = [(torch.randn(2, 16000),), (torch.randn(1, 11111),)]
    auto, name = transformers.AutoModelForCTC, "facebook/wav2vec2-base-960h"
    return pretrained(auto, name, lambda m, x: m(x).logits, feeds, (BATCH_SEQ,), 5e-3)
