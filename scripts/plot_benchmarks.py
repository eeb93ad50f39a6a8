"""Draw the latency columns of the tables in docs/benchmarks.md, as docs/benchmarks.svg."""

from __future__ import annotations

import re
from pathlib import Path

from matplotlib import pyplot

PAGE = Path(__file__).resolve().parents[1] / "docs" / "benchmarks.md"
#: The heading of each table, and the ticks of its panel.
PANELS = {"Blocks": (1, 2, 5, 10, 20), "Models": (1, 1.1, 1.2, 1.3, 1.4)}


def latency_gains(heading: str) -> dict[str, float]:
    section = PAGE.read_text(encoding="utf-8").split(f"\n## {heading}\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\| `(\w+)` \| ([\d.]+) \|", section, re.MULTILINE)
    return {name: float(gain) for name, gain in sorted(rows, key=lambda row: float(row[1]))}


def main() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fixed", "font.size": 9})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(9, 4.6), layout="constrained")
    for axes, (heading, ticks) in zip(panels, PANELS.items()):
        gains = latency_gains(heading)
        bars = axes.barh(list(gains), [gain - 1 for gain in gains.values()], left=1, height=0.6)
        axes.bar_label(bars, [f"{gain:.2f}" for gain in gains.values()], padding=3)
        axes.axvline(1, color="black", linewidth=0.8)
        axes.set(title=heading, xscale="log", xlabel="Stock graph's latency over ours")
        axes.set_xticks(ticks, [f"{tick}×" for tick in ticks])
        axes.set_xlim(ticks[-1] ** -0.25, max(ticks[-1], *gains.values()) ** 1.15)
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(PAGE.with_suffix(".svg"), metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
