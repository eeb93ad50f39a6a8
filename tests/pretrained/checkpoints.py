"""Tiny checkpoints with random weights, saved as their authors would save them."""

import json
import string

import safetensors.torch
import torch
import transformers as tf

from onnxscript_ops.pretrained import synthetic

SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 2, "initializer_range": 0.1}
SEQ2SEQ = {"d_model": 32, "init_std": 0.2, "encoder_layers": 1, "decoder_layers": 2}
SEQ2SEQ |= {f"{side}_attention_heads": 2 for side in ("encoder", "decoder")}
SEQ2SEQ |= {f"{side}_ffn_dim": 64 for side in ("encoder", "decoder")}
TEXT = {"vocab_size": 400, "pad_token_id": 0}
ENDS = {"bos_token_id": 2, "eos_token_id": 3}
IMAGE = {"image_size": 32, "patch_size": 8}
WAVES = {"conv_dim": (16, 16), "conv_stride": (8, 8), "conv_kernel": (10, 8)}
WAVES |= {"num_conv_pos_embeddings": 8, "num_conv_pos_embedding_groups": 2, "vocab_size": 32}
MAMBA = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 4, "num_local_experts": 0}
MAMBA |= {"shared_intermediate_size": 32, "layer_types": ["linear_attention", "full_attention"]}
#: The token that stands for a feature of a picture or a sound. No text has it.
PLACEHOLDER = 4


def tokenizer(*inputs):
    trained = tf.BertTokenizer().train_new_from_iterator(
        [synthetic.texts()], 400, show_progress=False
    )
    pieces = sorted(trained.get_vocab().keys() - set(trained.all_special_tokens))
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]
    names = ["input_ids", "attention_mask", *inputs]
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    return tf.BertTokenizer(vocabulary, model_max_length=64, model_input_names=names)


def squares():
    return tf.ViTImageProcessorPil(size={"height": 32, "width": 32})


def bert(kind):
    return kind(tf.BertConfig(**SIZES, **TEXT)), tokenizer("token_type_ids")


def characters(folder):
    symbols = ["<pad>", "<s>", "</s>", "<unk>", "|", "'", *string.ascii_uppercase]
    (folder / "vocab.json").write_text(json.dumps({x: i for i, x in enumerate(symbols)}))
    extractor = tf.Wav2Vec2FeatureExtractor(return_attention_mask=True)
    return tf.Wav2Vec2Processor(extractor, tf.Wav2Vec2CTCTokenizer(str(folder / "vocab.json")))


def sentence_modules(folder, **pooling):
    kinds = ["Transformer", "Pooling", "Dense", "Normalize"]
    entries = [
        {"path": f"{i}_{kind}" if i else "", "type": f"sentence_transformers.models.{kind}"}
        for i, kind in enumerate(kinds)
    ]
    dense = {"in_features": 32, "out_features": 8, "bias": True}
    dense["activation_function"] = "torch.nn.modules.activation.Tanh"
    for name, content in [
        ("modules.json", entries),
        ("1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True}),
        ("2_Dense/config.json", dense),
    ]:
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(json.dumps(content))
    weights = {"linear.weight": torch.randn(8, 32) / 4, "linear.bias": torch.randn(8)}
    safetensors.torch.save_file(weights, folder / "2_Dense/model.safetensors")
    return ()


def detr():
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "out_features": ["stage4"]}
    backbone = tf.ResNetConfig(embedding_size=8, **stages)
    config = tf.DetrConfig(backbone_config=backbone, num_queries=5, **SEQ2SEQ)
    processor = tf.DetrImageProcessorPil(size={"shortest_edge": 64, "longest_edge": 128})
    return tf.DetrForObjectDetection(config), processor


def swin():
    """At the processor's size its last stage has one window, and stops shifting for good."""
    sizes = {"embed_dim": 8, "depths": [2, 2], "num_heads": [1, 2], "initializer_range": 0.3}
    config = tf.SwinConfig(image_size=32, patch_size=4, window_size=4, **sizes)
    return tf.SwinForImageClassification(config), squares()


def clip():
    config = tf.CLIPConfig(
        text_config=SIZES | TEXT | ENDS, vision_config=SIZES | IMAGE, projection_dim=8
    )
    return tf.CLIPModel(config), tokenizer(), squares()


def whisper():
    config = tf.WhisperConfig(
        **SEQ2SEQ,
        **TEXT,
        **ENDS,
        decoder_start_token_id=2,
        begin_suppress_tokens=None,
    )
    extractor = tf.WhisperFeatureExtractor()
    return tf.WhisperForConditionalGeneration(config), extractor, tokenizer()


def captioner():
    decoder = tf.GPT2Config(n_embd=48, n_layer=1, n_head=2, initializer_range=0.2, **TEXT, **ENDS)
    config = tf.VisionEncoderDecoderConfig.from_encoder_decoder_configs(
        tf.ViTConfig(**SIZES, **IMAGE), decoder, decoder_start_token_id=2, pad_token_id=0
    )
    return tf.VisionEncoderDecoderModel(config), squares(), tokenizer()


def t5(kind):
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 2}
    return kind(tf.T5Config(**sizes, **TEXT, eos_token_id=3, decoder_start_token_id=0)), tokenizer()


def decoder(kind, **settings):
    config = kind.config_class(**SIZES | TEXT | ENDS | settings, num_key_value_heads=1)
    return kind(config), tokenizer()


def seeing(kind, processor, **settings):
    text = SIZES | TEXT | ENDS | {"num_key_value_heads": 1, "head_dim": 16}
    model = kind(kind.config_class(text_config=text, vision_config=SIZES | IMAGE, **settings))
    for weight in model.parameters():  # a projection may start as zeros
        weight.data += torch.randn_like(weight) / 20
    return model, processor, tokenizer()


def tiles():
    sizes = {"size": {"longest_edge": 64}, "max_image_size": {"longest_edge": 32}}
    return tf.Idefics3ImageProcessorPil(**sizes)


def voxtral():
    audio = SIZES | {"num_mel_bins": 8, "max_source_positions": 50, "model_type": "voxtral_encoder"}
    text = SIZES | TEXT | ENDS | {"num_key_value_heads": 1, "head_dim": 16, "model_type": "llama"}
    config = tf.VoxtralConfig(audio_config=audio, text_config=text, audio_token_id=PLACEHOLDER)
    extractor = tf.WhisperFeatureExtractor(feature_size=8, chunk_length=1)
    return tf.VoxtralForConditionalGeneration(config), extractor, tokenizer()


#: Each gives what is to be saved in the folder.
KINDS = {
    "sentences": lambda folder: (*bert(tf.BertForMaskedLM), *sentence_modules(folder)),
    "masked": lambda _: bert(tf.BertForMaskedLM),
    "ranker": lambda _: bert(tf.BertForSequenceClassification),
    "answers": lambda _: bert(tf.BertForQuestionAnswering),
    "choices": lambda _: bert(tf.BertForMultipleChoice),
    "bare": lambda _: bert(tf.BertModel)[:1],
    "entailment": lambda _: (
        tf.BartForSequenceClassification(tf.BartConfig(**SEQ2SEQ, **TEXT, **ENDS)),
        tokenizer(),
    ),
    "unpadded": lambda _: decoder(tf.LlamaForSequenceClassification, pad_token_id=None),
    "vit": lambda _: (tf.ViTForImageClassification(tf.ViTConfig(**SIZES, **IMAGE)), squares()),
    "dinov2": lambda _: (tf.Dinov2Model(tf.Dinov2Config(**SIZES, **IMAGE)), squares()),
    "swin": lambda _: swin(),
    "detr": lambda _: detr(),
    "clip": lambda _: clip(),
    "ctc": lambda folder: (
        tf.Wav2Vec2ForCTC(tf.Wav2Vec2Config(**SIZES, **WAVES, feat_extract_norm="layer")),
        characters(folder),
    ),
    "llama": lambda _: decoder(tf.LlamaForCausalLM),
    "window": lambda _: decoder(tf.MistralForCausalLM, sliding_window=4),
    "one_head": lambda _: decoder(tf.GPTBigCodeForCausalLM),
    "convolutions": lambda _: decoder(tf.Lfm2ForCausalLM, layer_types=["conv", "full_attention"]),
    "mamba": lambda _: decoder(tf.GraniteMoeHybridForCausalLM, **MAMBA),
    "llava": lambda _: seeing(
        tf.LlavaForConditionalGeneration, squares(), image_token_index=PLACEHOLDER
    ),
    "gemma3": lambda _: seeing(
        tf.Gemma3ForConditionalGeneration,
        squares(),
        image_token_index=PLACEHOLDER,
        mm_tokens_per_image=4,
    ),
    "tiles": lambda _: seeing(
        tf.Idefics3ForConditionalGeneration, tiles(), image_token_id=PLACEHOLDER, pad_token_id=0
    ),
    "voxtral": lambda _: voxtral(),
    "t5": lambda _: t5(tf.T5ForConditionalGeneration),
    "bart": lambda _: (
        tf.BartForConditionalGeneration(
            tf.BartConfig(**SEQ2SEQ, **TEXT, **ENDS, forced_eos_token_id=None)
        ),
        tokenizer(),
    ),
    "whisper": lambda _: whisper(),
    "captioner": lambda _: captioner(),
}


def saved(kind, place, seed=0):
    folder = place / kind
    folder.mkdir(parents=True)
    torch.manual_seed(seed)
    for thing in KINDS[kind](folder):
        thing.save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text("utf-8")) | changes))
