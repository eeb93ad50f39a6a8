"""Where a checkpoint's files are, and one sentence for each way in which they cannot be had."""

from __future__ import annotations

import codecs
import contextlib
import dataclasses
import functools
import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import huggingface_hub
from huggingface_hub import errors

from onnxscript_ops.pretrained.errors import CheckpointError
from onnxscript_ops.verifier.errors import one_line

Json = dict[str, Any]
#: The files of text that transformers reads from a checkpoint.
_TEXTS = """config.json generation_config.json tokenizer_config.json special_tokens_map.json
added_tokens.json tokenizer.json vocab.json vocab.txt merges.txt chat_template.jinja
preprocessor_config.json processor_config.json model.safetensors.index.json""".split()
_LFS_POINTER = b"version https://git-lfs"


@dataclasses.dataclass(frozen=True)
class Source:
    """A name on the hub or a local folder, and the folder within it that holds the model."""

    name: str
    revision: str | None = None
    trust_remote_code: bool = False
    subfolder: str = ""
    #: Files that are not in the cache, and that the hub could not be asked for.
    unknown: set[str] = dataclasses.field(default_factory=set)

    @property
    def is_local(self) -> bool:
        return os.path.isdir(self.name)

    @property
    def options(self) -> Json:
        """The keywords for any `from_pretrained`."""
        return {
            "revision": self.revision,
            "trust_remote_code": self.trust_remote_code,
            "subfolder": self.subfolder,
        }

    def inside(self, subfolder: str) -> Source:
        if Path(subfolder).is_absolute() or ".." in Path(subfolder).parts:
            raise CheckpointError(f"{self.name} names the folder {subfolder}, which is outside it.")
        return dataclasses.replace(self, subfolder=subfolder)

    def require_readable(self) -> None:
        """Refuse a local file that is damaged, and name it.

        transformers passes over a generation_config.json that it cannot read, takes a byte order
        mark for a part of the first token, and elsewhere does not say which file is at fault.
        """
        for path in sorted(Path(self.name, self.subfolder).glob("*.*")) if self.is_local else ():
            if not path.is_file() or (path.name not in _TEXTS and path.suffix != ".safetensors"):
                continue
            with path.open("rb") as file:
                start = file.read(len(_LFS_POINTER))
            if start == _LFS_POINTER:
                raise CheckpointError(f"{path} is only Git LFS's pointer: run `git lfs pull`.")
            marks = codecs.BOM_UTF8, codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE
            if path.name in _TEXTS and start.startswith(marks):
                raise CheckpointError(
                    f"{path} starts with a byte order mark, which transformers cannot read: save "
                    "it as UTF-8 without one."
                )
            if path.name in _TEXTS and path.suffix == ".json":
                if not isinstance(self.json(path.name), dict):
                    raise CheckpointError(f"{path} does not hold a JSON object.")

    def file(self, name: str) -> Path | None:
        """The local path of one of the checkpoint's files, or None if it has no such file."""
        if self.is_local:
            path = Path(self.name, self.subfolder, name)
            return path if path.is_file() else None
        place: Json = {"revision": self.revision, "subfolder": self.subfolder or None}
        with self.explained():
            try:
                return Path(huggingface_hub.hf_hub_download(self.name, name, **place))
            except errors.EntryNotFoundError as error:
                if 404 in _statuses(error):  # a mirror's answer does not say what was not found
                    return None
                cached = functools.partial(
                    huggingface_hub.try_to_load_from_cache, self.name, revision=self.revision
                )
                if not isinstance(cached("config.json"), str):
                    raise
                if cached(Path(self.subfolder, name).as_posix()) is None:
                    self.unknown.add(name)
                return None

    def json(self, name: str) -> Any:
        """The contents of one of the checkpoint's JSON files, or None if it has no such file."""
        path = self.file(name)
        try:
            return path and json.loads(path.read_text("utf-8-sig"))
        except ValueError as error:
            raise CheckpointError(
                f"The {name} of {self.name} is not JSON: {one_line(error)}."
            ) from error

    @contextlib.contextmanager
    def explained(self) -> Iterator[None]:
        """Turn an error into one sentence on its cause, which transformers wraps in paragraphs."""
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(self._sentence(error)) from error

    def _sentence(self, error: Exception) -> str:
        causes = list(_causes(error))

        def has(*kinds: type[BaseException]) -> bool:
            return any(isinstance(cause, kinds) for cause in causes)

        name = self.name
        if has(errors.GatedRepoError):
            return f"{name} is gated: ask for access on its page, then run `hf auth login`."
        if has(errors.HFValidationError):
            return f"{name} is neither a folder nor a name such as a model on the hub has."
        if has(errors.RepositoryNotFoundError):
            return (
                f"{name} is neither a folder nor a model on the hub: check the spelling, or run "
                "`hf auth login` if it is private."
            )
        if has(errors.RevisionNotFoundError):
            return f"{name} has no revision {self.revision}."
        if statuses := _statuses(error) - {404}:
            return f"The hub answered with status {min(statuses)} when it was asked for {name}."
        if has(errors.LocalEntryNotFoundError, ConnectionError) and not _statuses(error):
            return f"The hub cannot be reached, and {name} is not a folder or whole in the cache."
        if "trust_remote_code" in str(error) and not self.trust_remote_code:
            return self.untrusted
        if has(ImportError):
            return _missing_package(name, causes)
        return f"Cannot load {name}: {one_line(error)}."

    @property
    def untrusted(self) -> str:
        return (
            f"{self.name} needs Python code from its repository: read that code, then pass "
            "--trust-remote-code (in Python, trust_remote_code=True)."
        )


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _statuses(error: BaseException) -> set[int]:
    return {x.response.status_code for x in _causes(error) if isinstance(x, errors.HfHubHTTPError)}


def _missing_package(name: str, causes: list[BaseException]) -> str:
    error = next(cause for cause in causes if isinstance(cause, ImportError))
    advised = re.findall(r"pip install (?:-\S+ )*['\"]?([\w-]+)", str(error))
    required = re.findall(r"requires the (\w+) library", str(error))
    absent = [error.name.partition(".")[0]] if error.name else []
    if packages := [x.lower() for x in advised or required or absent]:
        package = "pillow" if {"pil", "pillow"} & set(packages) else packages[0]
        return f"{name} needs the package {package}, which is not installed."
    return f"{name} needs a package that is not installed: {one_line(error)}."
