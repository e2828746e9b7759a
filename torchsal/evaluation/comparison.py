"""Score several methods on several data sets, for a paper."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from torchsal.errors import require
from torchsal.evaluation.folders import Evaluation, evaluate
from torchsal.evaluation.tables import csv_rows
from torchsal.io.truth import MaskKind
from torchsal.io.writing import check_output_file, only_over
from torchsal.runtime.progress import Reporter

PLACEHOLDER = "{set}"
PLOT_FORMATS = "png", "pdf", "svg"


@dataclass(frozen=True, kw_only=True)
class Comparison:
    """What to score, and which files to write of it."""

    masks: str
    maps: dict[str, str]
    """Each method's folder, by its name."""
    sets: Sequence[str] = ("",)
    """Each stands in turn for `PLACEHOLDER` in the folders."""
    rescale: bool = False
    mask_kind: MaskKind = "auto"
    workers: int | None = None
    csv: Path | None = None
    plots: Path | None = None
    plot_format: str = "png"
    overwrite: bool = False

    def run(self, reporter: Reporter) -> dict[str, dict[str, Evaluation]]:
        """Give the results by method and then by data set."""
        for folder in self.masks, *self.maps.values():
            require(any(self.sets) == (PLACEHOLDER in folder), f"--sets and {PLACEHOLDER} in every folder go together")
        require(self.plot_format in PLOT_FORMATS, f"--plot-format takes {', '.join(PLOT_FORMATS)}")
        tables, figures = only_over("table", self.overwrite), only_over("plot", self.overwrite)
        if self.csv is not None:
            check_output_file(self.csv, (".csv",), tables)
        if self.plots is not None:
            from torchsal.evaluation.plots import plot_paths, save_plots  # Matplotlib is slow to import

            for path in (path for name in self.sets for path in plot_paths(self.plots / name, self.plot_format)):
                check_output_file(path, (path.suffix,), figures)

        results: dict[str, dict[str, Evaluation]] = {method: {} for method in self.maps}
        with csv_rows(self.csv, tables) if self.csv else contextlib.nullcontext() as on_image:
            for name in self.sets:
                masks, *folders = (folder.replace(PLACEHOLDER, name) for folder in (self.masks, *self.maps.values()))
                options = {"rescale": self.rescale, "mask_kind": self.mask_kind, "workers": self.workers}
                found = evaluate(masks, *folders, on_image=on_image, progress=True, **options)  # type: ignore[arg-type]
                for method, folder in zip(self.maps, folders, strict=True):
                    result = results[method][name] = found[folder]
                    if result.resized:
                        reporter.say(
                            f"{folder}: {result.resized} of {result.scores.count} maps were resized to their masks"
                        )
        for name in self.sets:
            if self.plots is not None:
                curves = {method: by_set[name].scores for method, by_set in results.items()}
                save_plots(curves, self.plots / name, self.plot_format, figures)
        return results
