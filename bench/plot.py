"""Draws docs/performance.svg from compare.py's JSON, with Matplotlib.

python bench/plot.py OUT.svg RESULTS.json...
"""

import json
import sys
from collections import defaultdict
from pathlib import Path

import matplotlib.pyplot as plt
from matplotlib import ticker

PANELS = {"gpu": "one GPU, time-sliced", "mps": "one GPU, under MPS", "host": "host memory"}
UNITS = ((20, "MiB"), (10, "KiB"), (0, "B"))


def size_label(size: int) -> str:
    return next(f"{size >> shift} {unit}" for shift, unit in UNITS if size >> shift)


def main() -> None:
    out, *inputs = sys.argv[1:]
    records = [record for name in inputs for record in json.loads(Path(name).read_text())]
    plt.rcParams.update({"svg.fonttype": "none", "font.size": 9, "path.simplify": True})
    figure, axes = plt.subplots(1, len(PANELS), figsize=(11, 3.4), layout="constrained")
    colors = {"commsvc": "C0"}  # a contestant has the same one in every panel
    for panel, (mode, title) in zip(axes, PANELS.items(), strict=True):
        lines: dict[str, dict[int, float]] = defaultdict(dict)
        for record in records:
            if (record["mode"], record["ranks"], record["workload"]) == (mode, 2, "allreduce"):
                for name, time in record["micros"].items():
                    if "cudaMallocAsync" not in name:
                        lines[name][record["bytes"]] = time
        if not lines:
            panel.remove()
            continue
        for name, points in lines.items():
            color = colors.setdefault(name, f"C{len(colors)}")
            style = {"lw": 2.2, "zorder": 3} if name == "commsvc" else {"lw": 1, "ms": 3}
            x, y = zip(*sorted(points.items()), strict=True)
            panel.loglog(x, y, "o-", label=name, color=color, **style)
        sizes = sorted({size for points in lines.values() for size in points})
        panel.set(title=title, ylabel="µs an all-reduce, 2 ranks")
        panel.set_xticks(sizes, [size_label(size) for size in sizes])
        low, high = panel.get_ylim()
        if high < 100 * low:
            panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
        panel.yaxis.set_major_formatter("{x:,.0f}")
        panel.minorticks_off()
        panel.legend(frameon=False)
    figure.savefig(out, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
