"""A runtime and its sessions, as this process sees them."""

from __future__ import annotations

import dataclasses
import itertools
import os
import platform
import threading
from collections.abc import Mapping
from typing import Any

import onnx
import torch

from onnxscript_ops.runtimes.channel import Child, Local
from onnxscript_ops.runtimes.errors import LoadError, RunError, RuntimeFailure, UnavailableError
from onnxscript_ops.runtimes.tensors import ONNX_TYPES, TORCH_TYPES, from_bytes, to_bytes
from onnxscript_ops.runtimes.worker import Message

Model = onnx.ModelProto | bytes | str | os.PathLike[str]
_PRODUCTS = {"web": "onnxruntime-web", "openvino": "OpenVINO", "reference": "onnx.reference"}
_CPU_ALIASES = {"amd64": "x86_64", "aarch64": "arm64"}


@dataclasses.dataclass(frozen=True)
class Platform:
    """All that a known failure may depend on."""

    os: str  # linux, darwin, windows
    cpu: str  # x86_64, arm64
    runtime: str  # onnxruntime, openvino, web, reference
    version: str
    provider: str  # CPU, CUDA, OpenVINO, WASM, ...

    @property
    def product(self) -> str:
        """The name that people know it by, and its version."""
        return f"{_PRODUCTS.get(self.runtime, self.runtime)} {self.version}"

    def __str__(self) -> str:
        return f"{self.product} ({self.provider}, {self.os} {self.cpu})"


class Runtime:
    """Loads models. Made by `resolve`; `command` starts its worker, or None for this process."""

    def __init__(
        self,
        name: str,
        provider: str = "CPU",
        options: Mapping[str, str] | None = None,
        command: list[str] | None = None,
        timeout: float = 300,
    ) -> None:
        self.options = dict(options or {})
        self._start = {"do": "start", "runtime": name, "provider": provider}
        self._command, self._timeout = command, timeout
        self._keys = itertools.count()
        self._dropped: list[int] = []
        self._lock = threading.RLock()
        self._channel, hello = self._connect()
        cpu = platform.machine().lower()
        self.platform = Platform(
            platform.system().lower(),
            _CPU_ALIASES.get(cpu, cpu),
            name,
            hello["version"],
            hello["provider"],
        )

    def load(
        self,
        model: Model,
        *,
        optimize: bool = True,
        threads: int = 1,
        config: Mapping[str, str] | None = None,
    ) -> Session:
        """Load a model.

        `config` has entries for ONNX Runtime's session, which other runtimes ignore.

        Raises LoadError, and from another process CrashError or HangError.
        """
        request, blobs = self._loading(model, optimize, threads)
        return Session(self, ({**request, "config": dict(config or {})}, blobs))

    def placement(self, model: Model, feeds: Mapping[str, torch.Tensor]) -> dict[str, str]:
        """The provider that really ran each node of the optimized graph, by the node's name.

        Empty where there is only one provider, and so nothing to hand a node back to.
        """
        if self.platform.runtime != "onnxruntime" or self.platform.provider == "CPU":
            return {}
        request, blobs = self._loading(model, True, 1)
        tensors, data = _encode(feeds)
        request.update(do="placement", tensors=tensors)
        nodes = self._ask(request, blobs + data, RunError)[0]["nodes"]
        return {node: name.removesuffix("ExecutionProvider") for node, name in nodes.items()}

    def close(self) -> None:
        """Stop the worker's process, if there is one. A later request starts another."""
        self._channel.close()

    def __enter__(self) -> Runtime:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _connect(self) -> tuple[Local | Child, dict[str, Any]]:
        channel = Local() if self._command is None else Child(self._command, self._timeout)
        try:
            hello, _ = channel.ask({**self._start, "options": self.options}, [])
        except RuntimeFailure as failure:
            hello = {"error": str(failure)}
        if "error" in hello:
            channel.close()
            raise UnavailableError(f"Cannot use {self._start['runtime']}: {hello['error']}.")
        return channel, hello

    def _loading(self, model: Model, optimize: bool, threads: int) -> Message:
        path = ""
        if isinstance(model, (str, os.PathLike)):
            path, model = os.path.abspath(model), b""
            if self.platform.runtime == "web":  # WASM has no file system
                try:
                    model = onnx.load(path)
                except Exception as error:
                    raise LoadError(str(error)) from error
        data = model if isinstance(model, bytes) else model.SerializeToString()
        return {"do": "load", "path": path, "optimize": optimize, "threads": threads}, [data]

    def _ask(self, request: dict[str, Any], blobs: list[Any], failure: type[Exception]) -> Message:
        with self._lock:
            if not self._channel.alive:
                self._channel, _ = self._connect()
            dropped, self._dropped = self._dropped, []
            reply, data = self._channel.ask({**request, "drop": dropped}, blobs)
        if "error" in reply:
            raise failure(reply["error"])
        return reply, data

    def _drop(self, key: int) -> None:
        # The collector may call this in the middle of a message, so a child is told later.
        if isinstance(self._channel, Local):
            self._channel.ask({"do": "drop", "drop": [key]}, [])
        else:
            self._dropped.append(key)


class Session:
    """A loaded model."""

    def __init__(self, runtime: Runtime, loading: Message) -> None:
        self._runtime, self._loading, self._key = runtime, loading, next(runtime._keys)
        self._load()

    def run(self, feeds: Mapping[str, torch.Tensor]) -> list[torch.Tensor]:
        """The outputs. Raises RunError, and from another process CrashError or HangError."""
        if not self._channel.alive:
            self._load()
        tensors, blobs = _encode(feeds)
        request = {"do": "run", "session": self._key, "tensors": tensors}
        reply, data = self._runtime._ask(request, blobs, RunError)
        if any(tensor["type"] not in TORCH_TYPES for tensor in reply["tensors"]):
            raise RunError("an output has a type that PyTorch cannot hold")
        return [from_bytes(t["type"], t["shape"], blob) for t, blob in zip(reply["tensors"], data)]

    def _load(self) -> None:
        request, blobs = self._loading
        self._runtime._ask({**request, "session": self._key}, blobs, LoadError)
        self._channel = self._runtime._channel

    def __del__(self) -> None:
        self._runtime._drop(self._key)


def _encode(feeds: Mapping[str, torch.Tensor]) -> tuple[list[dict[str, Any]], list[Any]]:
    for name, tensor in feeds.items():
        if tensor.dtype not in ONNX_TYPES:
            raise RunError(f"input {name} is {tensor.dtype}, which ONNX cannot hold")
    tensors = [
        {"name": name, "type": ONNX_TYPES[tensor.dtype], "shape": list(tensor.shape)}
        for name, tensor in feeds.items()
    ]
    return tensors, [to_bytes(tensor) for tensor in feeds.values()]
