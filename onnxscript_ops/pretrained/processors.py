"""A checkpoint's tokenizer and processors, to and from files."""

from __future__ import annotations

import dataclasses
import json
import shutil
from pathlib import Path

import tokenizers
import transformers
from transformers import BaseImageProcessor, PreTrainedTokenizerBase, SequenceFeatureExtractor

from onnxscript_ops.pretrained.source import Source

_TOKENIZER_FILES = """tokenizer_config.json tokenizer.json vocab.txt vocab.json spiece.model
tokenizer.model sentencepiece.bpe.model""".split()
_OWN, _JOINT = "preprocessor_config.json", "processor_config.json"


@dataclasses.dataclass
class Processors:
    """A checkpoint's tokenizer and processors. Each is None if it has no files for it."""

    tokenizer: PreTrainedTokenizerBase | None = None
    images: BaseImageProcessor | None = None
    audio: SequenceFeatureExtractor | None = None
    #: Files that are copied unchanged, since Transformers.js was written for them as the hub has
    #: them.
    originals: dict[str, Path] = dataclasses.field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, model_type: str) -> Processors:
        found = cls(originals={x: path for x in (_OWN, _JOINT) if (path := source.file(x))})
        own, joint = source.json(_OWN), source.json(_JOINT) or {}
        is_audio = bool(own) and "sampling_rate" in own
        with source.explained():
            # Without files, transformers would make up a tokenizer with an empty vocabulary.
            if any(map(source.file, _TOKENIZER_FILES)):
                auto = transformers.AutoTokenizer
                found.tokenizer = auto.from_pretrained(source.name, **source.options)
            if is_audio or {"feature_extractor", "audio_processor"} & joint.keys():
                extractor = transformers.AutoFeatureExtractor
                found.audio = extractor.from_pretrained(source.name, **source.options)
            if (own and not is_audio) or "image_processor" in joint or model_type == "timm_wrapper":
                processor = transformers.AutoImageProcessor
                found.images = processor.from_pretrained(source.name, **source.options)
        return found

    def save(self, folder: Path) -> None:
        for name, path in self.originals.items():
            shutil.copyfile(path, folder / name)
        processor = self.images or self.audio
        if processor is not None and _OWN not in self.originals:
            settings = json.loads(processor.to_json_string())
            if _JOINT in self.originals:
                joint = json.loads(self.originals[_JOINT].read_text("utf-8-sig"))
                settings["processor_class"] = joint.get("processor_class")
            (folder / _OWN).write_text(json.dumps(settings, indent=2), encoding="utf-8")
        if self.tokenizer is not None:
            # Transformers.js looks for the chat template in the tokenizer's configuration.
            self.tokenizer.save_pretrained(folder, save_jinja_files=False)
            if isinstance(self.tokenizer, transformers.Wav2Vec2CTCTokenizer):
                _save_characters(self.tokenizer, folder / "tokenizer.json")


def _save_characters(tokenizer: transformers.Wav2Vec2CTCTokenizer, path: Path) -> None:
    """Write tokenizer.json for a character tokenizer, which transformers keeps only in Python."""
    vocabulary, space = tokenizer.get_vocab(), str(tokenizer.word_delimiter_token)
    same = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, [], unk_token=tokenizer.unk_token)
    )
    same.normalizer = tokenizers.normalizers.Replace(" ", space)
    cleanup = bool(tokenizer.clean_up_tokenization_spaces)
    same.decoder = tokenizers.decoders.CTC(tokenizer.pad_token, space, cleanup)
    # Not special: those are dropped before decoding, and the blank must part repeated letters.
    same.add_tokens([token for token in tokenizer.all_special_tokens if token != space])
    same.save(str(path))
