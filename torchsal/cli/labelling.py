"""`torchsal review` and `torchsal export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchsal.cli import options
from torchsal.errors import printable, require
from torchsal.runtime.progress import Reporter

Folder = Annotated[Path, Argument(help="What `torchsal detect --save objects` wrote.")]
Photos = Annotated[Path | None, Option(help="The folder of photos or shards, if it has moved since.")]


def review(
    folder: Folder,
    output: Annotated[Path, Option("--output", "-o", help="The .html file to write.")],
    limit: Annotated[int, Option(min=1, help="Show at most this many photos.")] = 300,
    photos: Photos = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a page for correcting the least confident photos with clicks and boxes.

    \b
    Example:
      torchsal review labels -o page.html
    """
    from torchsal.labelling.review import write_review

    failures = options.Failures()
    shown, total = write_review(folder, output, limit, photos, overwrite, failures)
    print(printable(f"{shown} of {total} photos: {output}"))
    failures.exit()


def export(
    folder: Folder,
    coco: Annotated[Path | None, Option(help="Write COCO JSON to this file.")] = None,
    yolo: Annotated[
        Path | None, Option(help="Write a YOLO data set to this folder, with copies of the photos.")
    ] = None,
    polygons: Annotated[bool, Option("--polygons", help="Give YOLO outlines in place of boxes.")] = False,
    min_confidence: Annotated[
        float, Option(min=0, max=1, help="Leave out less confident photos, unless corrected.")
    ] = 0,
    class_name: Annotated[str | None, Option(help="One class for all, in place of the folders' names.")] = None,
    photos: Photos = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write the objects as a data set for training a detector.

    \b
    Examples:
      torchsal export labels --coco instances.json --min-confidence 0.7
      torchsal export labels --yolo dataset --polygons
    """
    from torchsal.labelling.coco import write_coco
    from torchsal.labelling.export import Export
    from torchsal.labelling.labels import Labels
    from torchsal.labelling.yolo import write_yolo

    require(coco is not None or yolo is not None, "give --coco FILE or --yolo FOLDER")
    require(yolo is not None or not polygons, "--polygons is for --yolo: COCO gets the exact masks")
    failures = options.Failures()
    data_set = Export(Labels(folder, photos), failures, min_confidence, class_name, overwrite)
    if coco is not None:
        write_coco(data_set, coco)
        print(printable(f"{data_set}: {coco}, whose names are below {data_set.base}"))
    if yolo is not None:
        if kept := write_yolo(data_set, yolo, polygons):
            Reporter().say(f"{kept} photos stay as you edited, moved or deleted them: --overwrite replaces them")
        print(printable(f"{data_set}: {yolo}"))
    failures.exit()
