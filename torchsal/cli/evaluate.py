"""`torchsal evaluate`."""

import json
from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

from torchsal.cli import options
from torchsal.cli.options import split
from torchsal.errors import check_choice, require
from torchsal.runtime.progress import Reporter


def evaluate(
    masks: Annotated[str, Argument(help="The folder of ground-truth masks.")],
    maps: Annotated[list[str], Argument(help="Folders of maps, by any tool.")],
    sets: Annotated[list[str] | None, Option(help="Data sets, each of which stands for {set} in the folders.")] = None,
    names: Annotated[list[str] | None, Option(help="What to call the folders of maps, in their order.")] = None,
    metrics: Annotated[list[str] | None, Option(help="The table's columns, such as max_f,mae.")] = None,
    form: Annotated[str, Option("--format", help="The table's: text, markdown or latex.")] = "text",
    as_json: Annotated[bool, Option("--json", help="Print JSON in place of the table.")] = False,
    csv: Annotated[Path | None, Option(help="Write each image's scores to this .csv file.")] = None,
    plots: Annotated[Path | None, Option(help="Draw PR curves, ROC curves and P/R/F bars in this folder.")] = None,
    plot_format: Annotated[str, Option(help="png, pdf or svg.")] = "png",
    rescale: Annotated[bool, Option("--rescale", help="Stretch each map first, as PySODMetrics does.")] = False,
    mask_kind: options.MaskKind = "auto",
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score folders of maps against masks, side by side.

    \b
    Examples:
      torchsal evaluate ECSSD/masks maps/dinov2 maps/paper
      torchsal evaluate masks maps --json --csv scores.csv --plots figures
      torchsal evaluate '{set}/masks' 'ours/{set}' --sets ECSSD,SOD --names Ours --format latex
    """
    from torchsal.evaluation import tables
    from torchsal.evaluation.comparison import Comparison
    from torchsal.io.truth import MaskKind

    labels, data_sets = split(names) or maps, list(dict.fromkeys(split(sets))) or [""]
    require(len(labels) == len(maps), f"--names gives {len(labels)} names for {len(maps)} folders of maps")
    require(not names or len(set(labels)) == len(labels), "--names must all differ")
    columns = split(metrics) or (tables.SEVERAL_SETS if len(data_sets) > 1 else tables.ONE_SET)
    for column in columns:
        check_choice("--metrics", column, tables.HEADINGS)
    check_choice("--format", form, tables.LAYOUTS)
    check_choice("--mask-kind", mask_kind, get_args(MaskKind))
    folders = dict(zip(labels, maps, strict=True))
    files: Any = {"csv": csv, "plots": plots, "plot_format": plot_format, "overwrite": overwrite}
    scoring: Any = {"rescale": rescale, "mask_kind": mask_kind, "workers": workers}
    results = Comparison(masks=masks, maps=folders, sets=data_sets, **files, **scoring).run(Reporter())
    scores = {label: {name: result.figures() for name, result in by_set.items()} for label, by_set in results.items()}
    if as_json:
        print(json.dumps({folders[label]: by_set.get("", by_set) for label, by_set in scores.items()}, indent=2))
    else:
        print(tables.LAYOUTS[form](scores, columns))
