"""The README's chart of accuracy against inference time."""

from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, NullFormatter

VEDUTA_COLOUR = "#c2410c"
BASELINE_COLOUR = "#475569"
# The other presets are far less accurate, and would compress the accuracy axis.
PLOTTED_PRESETS = "fast", "default", "patches"
PANEL_TITLES = "Mean of six sets: scenes, rooms and aerial photos", "miniplaces: 100 classes"
# Offsets of labels from their markers in typographic points, by label and panel index.
DEFAULT_LABEL_OFFSET = 8, 0
LABEL_OFFSETS = {
    ("default + dinov2", 0): (0, 11),
    ("default + mobilenetv4", 0): (0, 11),
    ("SigLIP", 1): (-8, 0),
    ("DINOv2", 1): (-8, 0),
    ("MobileNetV3", 1): (-8, 0),
    ("MobileNetV4", 1): (-8, 0),
    ("MobileNetV4, int8", 1): (-8, 0),
}


def format_label(method: str) -> str:
    label = method.replace("default+", "default + ").partition("-")[0]
    return f"{label}, int8" if "Mobile" in method and "int8" in method else label


def draw_chart(
    points: Mapping[str, Sequence[tuple[float, float]]], veduta_methods: Collection[str], path: Path
) -> None:
    """`points` maps each method to its milliseconds and accuracy in each panel."""
    figure = Figure(figsize=(11, 4.4), dpi=110, layout="constrained")
    for panel, (axes, title) in enumerate(zip(figure.subplots(1, 2), PANEL_TITLES, strict=True)):
        for method, panel_points in points.items():
            is_veduta = method in veduta_methods
            if is_veduta and method.partition("+")[0] not in PLOTTED_PRESETS:
                continue
            colour, marker = (VEDUTA_COLOUR, "o") if is_veduta else (BASELINE_COLOUR, "s")
            axes.plot(*panel_points[panel], marker, color=colour, markersize=7)
            label = format_label(method)
            offset = LABEL_OFFSETS.get((label, panel), DEFAULT_LABEL_OFFSET)
            axes.annotate(
                label,
                panel_points[panel],
                offset,
                textcoords="offset points",
                color=colour,
                fontsize=9,
                va="center",
                ha=["center", "left", "right"][int(np.sign(offset[0]))],
            )
        axes.set(
            xscale="log", xlim=(0.45, 900), xlabel="Milliseconds from file to answer, one thread"
        )
        axes.set_title(title, loc="left", fontsize=11)
        axes.xaxis.set(
            major_formatter=FuncFormatter(lambda milliseconds, _: f"{milliseconds:g}"),
            minor_formatter=NullFormatter(),
        )
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
        axes.margins(y=0.08)
    left_axes = figure.axes[0]
    left_axes.set_ylabel("Accuracy, %")
    left_axes.plot([], [], "o", color=VEDUTA_COLOUR, label="veduta")
    left_axes.plot([], [], "s", color=BASELINE_COLOUR, label="A network, with logistic regression")
    left_axes.legend(loc="lower right", frameon=False, fontsize=9)
    figure.savefig(path)
