"""Export other libraries' models at batch 1 with dynamic axes, and run them at other sizes.

The weights are random. Each model has a process and a time limit of its own.
"""

from __future__ import annotations

from benchmarks import verdicts
from benchmarks.libraries import others, vision


def main() -> None:
    options = verdicts.sweep_parser("benchmarks.libraries", __doc__).parse_args()
    verdicts.sweep(vision.MODELS | others.MODELS, options, first=others.MODELS["torch.lstm_tagger"])


if __name__ == "__main__":
    main()
