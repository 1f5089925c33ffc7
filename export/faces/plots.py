"""Plots the face paper's figures 5 to 7: accuracy under rotation, inversion and blur."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from gazecaps.app.storage.files import atomic_write


def plot_robustness(reports: Mapping[str, Mapping[str, Any]], path: Path) -> None:
    """Save a figure to `path`. `reports` maps each run's name to the result of `evaluate_run`."""
    figure = Figure((11, 3.9), dpi=90, layout="constrained")
    rotation_axes, inversion_axes, blur_axes = figure.subplots(
        1, 3, sharey=True, width_ratios=(3, 2, 3)
    )
    bar_width = 0.8 / len(reports)
    for index, (name, report) in enumerate(reports.items()):
        for axes, key in ((rotation_axes, "by_rotation_deg"), (blur_axes, "by_blur_percent")):
            axes.plot(list(report[key]), list(report[key].values()), marker=".")
        bar_positions = np.arange(2) + (index + 0.5) * bar_width - 0.4
        accuracies = [report["accuracy"], report["inverted"]]
        inversion_axes.bar(bar_positions, accuracies, bar_width, label=name)

    rotation_axes.set(
        xlabel="rotation, °", ylabel="accuracy", ylim=(0, 1.02), xticks=range(0, 181, 30)
    )
    rotation_axes.yaxis.set_major_formatter(PercentFormatter(1))
    inversion_axes.set_xticks([0, 1], ["upright", "inverted"])
    blur_axes.set(xlabel="Gaussian blur, % of the image's width")
    legend = figure.legend(loc="outside upper center", ncols=min(len(reports), 4), frameon=False)
    for text in legend.get_texts():
        text.set_parse_math(False)  # A run's name may contain dollar signs.
    with atomic_write(path) as temporary_path:
        figure.savefig(temporary_path)
