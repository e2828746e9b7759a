"""`torchsal review` and `torchsal export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchsal.cli import options
from torchsal.errors import printable, require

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
    min_confidence: Annotated[float, Option(min=0, max=1, help="Leave out less confident photos.")] = 0,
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
    from torchsal.labelling.export import Export

    require(coco is not None or yolo is not None, "give --coco FILE or --yolo FOLDER")
    require(yolo is not None or not polygons, "--polygons is for --yolo: COCO gets the exact masks")
    failures = options.Failures()
    data_set = Export(folder, failures, min_confidence, class_name, overwrite)
    if coco is not None:
        data_set.coco(coco)
        print(printable(f"{data_set}: {coco}"))
    if yolo is not None:
        data_set.yolo(yolo, polygons, photos)
        print(printable(f"{data_set}: {yolo}"))
    failures.exit()
