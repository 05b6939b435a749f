"""Draw what vllm_engine.py printed: the speed of each engine, over that of vLLM as it comes. It needs matplotlib.

Usage: python benchmarks/vllm_plot.py RESULTS IMAGE
"""

import json
import sys
from pathlib import Path

from matplotlib.figure import Figure

from deltawave.tuning.plot import claim_plot, save

TITLES = {"f32": "Qwen3.5-4B, f32 state", "bf16": "bf16 state", "drafts": "3 drafts", "kimi": "Kimi-Linear's KDA"}
ENGINES = {"stock": ("vLLM", "0.75"), "replayssm": ("vLLM with ReplaySSM", "0.45"), "deltawave": ("deltawave", "C0")}


def main() -> None:
    source, image = map(Path, sys.argv[1:])
    output = claim_plot(image, force=False)
    times = {(x["case"], x["engine"]): x["wall_ms"] for x in map(json.loads, source.read_text().splitlines())}
    cases = list(dict.fromkeys(case for case, _ in times))
    figure = Figure((2.5 * len(cases) + 0.5, 3), layout="constrained")
    for case, axes in zip(cases, figure.subplots(1, len(cases), sharey=True, squeeze=False)[0], strict=True):
        stock, engines = times[case, "stock"], [engine for engine in ENGINES if (case, engine) in times]
        for position, engine in enumerate(engines):
            places = [i + 0.28 * (position - (len(engines) - 1) / 2) for i in range(len(stock))]
            speeds = [stock[batch] / ms for batch, ms in times[case, engine].items()]
            bars = axes.bar(places, speeds, 0.28, label=ENGINES[engine][0], color=ENGINES[engine][1])
            if engine == "deltawave":
                axes.bar_label(bars, fmt="%.2f", fontsize=8)
        axes.set_xticks(range(len(stock)), list(stock))
        axes.set(title=TITLES[case], xlabel="batch", ymargin=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("tokens a second, over vLLM's")
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False)
    save(figure, output)


if __name__ == "__main__":
    main()
