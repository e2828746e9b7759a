"""Draw the paper's Figures 5 to 7."""

from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from torchsal.errors import printable
from torchsal.io.figures import save_figure
from torchsal.io.writing import Guard
from torchsal.metrics import Accumulator

KIND = "plot"


def plot_paths(folder: Path, suffix: str) -> list[Path]:
    """List the files that `save_plots` writes."""
    return [folder / f"{name}.{suffix}" for name in ("pr_curves", "roc_curves", "f_measure_bars")]


def save_plots(results: dict[str, Accumulator], folder: Path, suffix: str, guard: Guard) -> None:
    """Draw PR curves, ROC curves and P/R/F bars, with one line or group of bars for each name."""
    precision_recall, roc, bars = plot_paths(folder, suffix)
    # Matplotlib would read text between dollar signs as mathematics.
    names = [printable(name).replace("$", r"\$") for name in results]
    curves = [{key: curve.tolist() for key, curve in result.curves().items()} for result in results.values()]
    for file, x, y, x_label, y_label in (
        (precision_recall, "recall_curve", "precision_curve", "Recall", "Precision"),
        (roc, "false_positive_curve", "recall_curve", "False positive rate", "True positive rate"),
    ):
        figure, axes = _blank()
        lines = [axes.plot(curve[x], curve[y])[0] for curve in curves]
        axes.set(xlabel=x_label, ylabel=y_label, xlim=(0, 1))
        axes.legend(lines, names)
        save_figure(figure, file, KIND, guard)

    figure, axes = _blank()
    figures = [result.compute() for result in results.values()]
    for shift, key, label in (-0.27, "precision", "Precision"), (0, "recall", "Recall"), (0.27, "f_measure", "F"):
        axes.bar([place + shift for place in range(len(names))], [scores[key] for scores in figures], 0.27, label=label)
    axes.set_xticks(range(len(names)), names, rotation=20, ha="right")
    figure.legend(loc="outside upper center", ncols=3)
    save_figure(figure, bars, KIND, guard)


def _blank() -> tuple[Figure, Axes]:
    figure = Figure(figsize=(6, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.set(ylim=(0, 1), axisbelow=True)
    axes.grid(alpha=0.3)
    return figure, axes
