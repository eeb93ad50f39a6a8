"""Which class loads a checkpoint: the one that it names, or transformers' own for a task."""

from __future__ import annotations

import difflib
import re
from collections.abc import Container
from typing import cast

import transformers
from transformers import PreTrainedConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.auto_factory import _BaseAutoModelClass

from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.pretrained.source import Json, Source

Loader = type[transformers.PreTrainedModel] | type[_BaseAutoModelClass]
#: Tasks of the hub for which transformers has no pipeline, and what follows `AutoModelFor`.
_WITHOUT_PIPELINE = {
    "image-to-text": "ImageTextToText",
    "summarization": "Seq2SeqLM",
    "text2text-generation": "Seq2SeqLM",
    "text-ranking": "SequenceClassification",
    "translation": "Seq2SeqLM",
}
#: A model that also takes pictures or sound has these tasks too, without its towers.
OF_TEXT_ALONE = ("causal-lm", "text-generation")


def configuration(source: Source) -> PreTrainedConfig:
    if not (settings := source.json("config.json")):
        what = "has no" if source.is_local else "is neither a folder nor a model on the hub with a"
        raise CheckpointError(f"{source.name} {what} config.json, which transformers needs.")
    # transformers would load a class of its own in the place of one that it may not run.
    is_known = all(hasattr(transformers, name) for name in settings.get("architectures") or ())
    if settings.get("auto_map") and not is_known and not source.trust_remote_code:
        raise CheckpointError(source.untrusted)
    with source.explained():
        config = transformers.AutoConfig.from_pretrained(source.name, **source.options)
    config._attn_implementation = None  # the file may name a kernel, which is code on the hub
    return config


def named_by(source: Source, config: PreTrainedConfig) -> Loader:
    """The class that saved the checkpoint, or else the only one that can have."""
    remote = getattr(config, "auto_map", {}) if source.trust_remote_code else {}
    for name in config.architectures or ():
        for auto, path in remote.items():
            if auto.startswith("AutoModel") and path.endswith(f".{name}"):
                return getattr(transformers, auto)
        with source.explained():
            found = getattr(transformers, name, None)
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
    # A configuration may name no class at all, as timm's do.
    heads = [task for task in _offered(config) if task != "feature-extraction"]
    if not config.architectures and len(heads) == 1:
        return _auto_classes()[heads[0]] if config.id2label else transformers.AutoModel
    raise CheckpointError(
        f"{source.name} names no class that transformers has: choose with --task among "
        f"{', '.join(_offered(config))}."
    )


def for_task(task: str, config: PreTrainedConfig) -> Loader:
    """The class for a task.

    `task` is the hub's name for it, or what follows `AutoModelFor`, such as `masked-lm`.
    """
    tasks = _tasks()
    if task not in tasks:
        close = difflib.get_close_matches(task, tasks, 1)
        advice = f"did you mean {close[0]}?" if close else f"try {', '.join(_offered(config))}."
        raise CheckpointError(f"There is no task {task!r}: {advice}")
    is_decoder = not getattr(config, "is_encoder_decoder", False)
    with_towers = [transformers.AutoModelForMultimodalLM] * (is_decoder and task in OF_TEXT_ALONE)
    for auto in (*tasks[task], *with_towers):
        if _serves(auto, config):
            return auto
    raise CheckpointError(
        f"A model of the type {config.model_type} has no class for {task}, but for "
        f"{', '.join(_offered(config))}."
    )


def for_embeddings(config: PreTrainedConfig) -> Loader:
    """The class that sentence-transformers would load: without a head, and without a decoder."""
    encoder = transformers.AutoModelForTextEncoding
    has_decoder = getattr(config, "is_encoder_decoder", False) or "EncoderModel" in str(
        config.architectures
    )
    return encoder if has_decoder and _serves(encoder, config) else transformers.AutoModel


def _serves(auto: type[_BaseAutoModelClass], config: PreTrainedConfig) -> bool:
    return type(config) in cast(Container[type], auto._model_mapping) or auto.__name__ in getattr(
        config, "auto_map", {}
    )


def _auto_classes() -> dict[str, type[_BaseAutoModelClass]]:
    prefix = "AutoModelFor"
    return {
        re.sub(r"(?<=[a-z])(?=[A-Z])", "-", name.removeprefix(prefix)).lower(): auto
        for name, auto in vars(modeling_auto).items()
        if name.startswith(prefix)
    } | {"feature-extraction": transformers.AutoModel}


def _tasks() -> dict[str, tuple[type[_BaseAutoModelClass], ...]]:
    from transformers.pipelines import SUPPORTED_TASKS, TASK_ALIASES  # slow to import

    piped = {task: tuple(cast(Json, entry)["pt"]) for task, entry in SUPPORTED_TASKS.items()}
    return {
        **{task: (auto,) for task, auto in _auto_classes().items()},
        **{k: (getattr(transformers, f"AutoModelFor{v}"),) for k, v in _WITHOUT_PIPELINE.items()},
        **{alias: piped[task] for alias, task in TASK_ALIASES.items() if task in piped},
        **piped,
    }


def _offered(config: PreTrainedConfig) -> list[str]:
    return sorted(task for task, auto in _auto_classes().items() if _serves(auto, config))
