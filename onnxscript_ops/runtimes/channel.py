"""How requests reach a worker: by a call in this process, or through a child's pipes."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import tempfile
import threading
import weakref
from typing import IO, Any

from onnxscript_ops.runtimes import worker
from onnxscript_ops.runtimes.errors import CrashError, HangError, UnavailableError


class Local:
    """A worker in this process: no start-up cost, and no shelter from a crash."""

    alive = True

    def __init__(self) -> None:
        self.ask = worker.Server().answer

    def close(self) -> None:
        """Does nothing, since there is no process to stop."""


class Child:
    """A worker in a process of its own. A crash or a hang costs one request."""

    def __init__(self, command: list[str], timeout: float) -> None:
        self._timeout, self._owner = timeout, os.getpid()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed with the process)
        try:
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log
            )
        except OSError as error:
            self._log.close()
            raise UnavailableError(f"Cannot start {command[0]}: {error.strerror}.") from None
        self.close = weakref.finalize(self, _stop, self._process, self._log, self._owner)

    @property
    def alive(self) -> bool:
        """Whether the worker can be asked.

        After a fork it cannot: the pipes belong to the parent.
        """
        return self.close.alive and self._owner == os.getpid()

    def ask(self, request: dict[str, Any], blobs: list[Any]) -> worker.Message:
        assert self._process.stdin is not None
        expired = threading.Event()

        def expire() -> None:
            expired.set()
            self._process.kill()

        # Starting up is not the model's doing, so a short limit does not apply to it.
        limit = max(self._timeout, 120) if request["do"] == "start" else self._timeout
        watchdog = threading.Timer(limit, expire)
        watchdog.daemon = True
        watchdog.start()
        try:
            worker.write_message(self._process.stdin, request, blobs)
            return worker.read_message(self._process.stdout)
        except (EOFError, OSError):
            obituary = self._obituary()
            self.close()
            if expired.is_set():
                raise HangError(f"no answer in {limit:g} s") from None
            raise CrashError(obituary) from None
        except BaseException:  # such as Ctrl-C: half a message is in the pipe
            self.close()
            raise
        finally:
            watchdog.cancel()
            if expired.is_set():
                self.close()

    def _obituary(self) -> str:
        status = self._process.wait()
        cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().splitlines()[-1:]
        return ": ".join([f"the process died ({cause})", *(line[:300] for line in last_words)])


def _stop(process: subprocess.Popen[bytes], log: IO[bytes], owner: int) -> None:
    if owner != os.getpid():
        return
    process.kill()
    process.wait()
    for stream in (process.stdin, process.stdout, log):
        with contextlib.suppress(OSError):
            stream.close()  # type: ignore[union-attr]
