"""`torchsal review` and `torchsal export`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from torchsal.cli import options
from torchsal.errors import UsageError, printable, require
from torchsal.runtime.progress import Reporter

Folder = Annotated[Path, Argument(help="What `torchsal detect --save objects` wrote.")]
Photos = Annotated[Path | None, Option(help="The folder of photos or shards, if it has moved since.")]


def review(
    folder: Folder,
    port: Annotated[int, Option(min=0, max=65535, help="The port to listen on. By default, any free one.")] = 0,
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write an .html page to look at, and serve none.")
    ] = None,
    limit: Annotated[int, Option(min=1, help="With -o, show at most this many photos.")] = 300,
    photos: Photos = None,
    method: Annotated[
        str | None, Option(help="By default, the one that detect used, like the prior and weights.")
    ] = None,
    prior: options.Prior = None,
    weights: options.Weights = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Accept, reject and correct the objects in a browser, least confident first.

    \b
    Examples:
      torchsal review labels
      torchsal review labels -o page.html
    """
    from torchsal.batch.notes import Making
    from torchsal.batch.rendering import Style
    from torchsal.labelling.labels import Labels
    from torchsal.labelling.sheet import write_sheet
    from torchsal.review.catalogue import Catalogue
    from torchsal.review.editor import Editor
    from torchsal.runtime.devices import claim_device

    failures = options.Failures()
    if output is not None:
        shown, total = write_sheet(folder, output, limit, photos, overwrite, failures)
        print(printable(f"{shown} of {total} photos: {output}"))
        failures.exit()
    try:
        from torchsal.review.server import serve
    except ImportError:
        raise UsageError("torchsal review needs the extra [review]: pip install starlette uvicorn") from None
    given = {name: value for name, value in {"prior": prior, "weights": weights}.items() if value is not None}
    catalogue = Catalogue(Labels(folder, photos), failures)
    editor = Editor(catalogue, claim_device(device), Making(method, given, Style()))
    Reporter().say(f"{len(catalogue.entries)} photos. Open this address, and end with Ctrl+C:")
    serve(editor, port, lambda address: print(address, flush=True))


def export(
    folder: Folder,
    coco: Annotated[Path | None, Option(help="Write COCO JSON to this file.")] = None,
    yolo: Annotated[
        Path | None, Option(help="Write a YOLO data set to this folder, with copies of the photos.")
    ] = None,
    polygons: Annotated[
        bool, Option("--polygons", help="Give outlines, in place of YOLO's boxes or COCO's masks.")
    ] = False,
    val: Annotated[float, Option(metavar="SHARE", help="Set this share of each class aside for validation.")] = 0,
    min_confidence: Annotated[
        float, Option(min=0, max=1, help="Leave out less confident photos, unless accepted or corrected.")
    ] = 0,
    class_name: Annotated[str | None, Option(help="One class for all, in place of the folders' names.")] = None,
    photos: Photos = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write the objects as a data set for training a detector.

    \b
    Examples:
      torchsal export labels --coco instances.json --min-confidence 0.7
      torchsal export labels --yolo dataset --polygons --val 0.2
    """
    from torchsal.labelling.coco import write_coco
    from torchsal.labelling.export import Export
    from torchsal.labelling.labels import Labels
    from torchsal.labelling.yolo import write_yolo

    require(coco is not None or yolo is not None, "give --coco FILE or --yolo FOLDER")
    require(0 <= val < 1, f"--val must be a share from 0 to under 1, not {val:g}")
    failures = options.Failures()
    data_set = Export(Labels(folder, photos), failures, min_confidence, class_name, overwrite, val)
    if coco is not None:
        files = " and ".join(map(str, write_coco(data_set, coco, polygons)))
        print(printable(f"{data_set}: {files}, whose names are below {data_set.base}"))
    if yolo is not None:
        if kept := write_yolo(data_set, yolo, polygons):
            Reporter().say(f"{kept} photos stay as you edited, moved or deleted them: --overwrite replaces them")
        print(printable(f"{data_set}: {yolo}"))
    failures.exit()
