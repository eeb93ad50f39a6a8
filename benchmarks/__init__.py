"""Benchmarks: run them from the repository's root with `python -m benchmarks`."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # or the runtimes report their use
