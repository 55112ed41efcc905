"""Draw the README's chart from the results that `race.py --json` saved."""

import argparse
import json
import statistics
from pathlib import Path

from matplotlib.figure import Figure

STYLES = {
    "opruntime": ("opruntime", "#c2410c"),
    "jax.jit": ("jax.jit", "#1d4ed8"),
    "torch": ("PyTorch", "#0f766e"),
    "torch.compile": ("torch.compile", "#5eead4"),
    "plain": ("plain NumPy or CuPy", "#9ca3af"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    options = parser.parse_args()
    saved = json.loads(options.results.read_bytes())
    figure = Figure(figsize=(9, 3.2), layout="constrained")
    axes, width = figure.subplots(), 0.8 / len(STYLES)
    labels = []
    for place, (workload, runs) in enumerate(saved["results"].items()):
        steps = {name: statistics.median(figures["step"]) for name, figures in runs.items()}
        fastest_peer = min(step for name, step in steps.items() if name != "opruntime")
        labels.append(workload)
        for slot, (name, (label, colour)) in enumerate(STYLES.items()):
            if name in steps:
                x = place + (slot - (len(STYLES) - 1) / 2) * width
                bars = axes.bar(x, fastest_peer / steps[name], width, color=colour, label=label if place == 0 else None)
                if name == "opruntime":
                    axes.bar_label(bars, fmt="%.1fx")
    machine = saved["machine"]
    hardware = machine.get("gpu") or f"{machine['cores']} cores of {machine['cpu']}"
    axes.set_xticks(range(len(labels)), labels)
    axes.set(ylabel="steps per second\n(fastest peer = 1)", title=f"One Adam training step on {hardware}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    figure.savefig(options.picture, dpi=110)


if __name__ == "__main__":
    main()
