"""`torchsal detect` and `torchsal explain`."""

import json
import os
from pathlib import Path
from typing import Annotated, Any, get_args

import typer
from typer import Option

import torchsal
from torchsal.cli import options
from torchsal.cli.options import check_choice, split
from torchsal.errors import printable, require
from torchsal.runtime.progress import Reporter

_FORMAT_OF = {".png": "png", ".webp": "webp", ".jpg": "jpg", ".jpeg": "jpg"}
_OTHER_FILES = ".json", ".pdf", ".psd", ".svg", ".tar", ".zip"


def detect(
    inputs: options.Inputs,
    output: Annotated[str, Option("--output", "-o", help="The folder to write to; for one photo, it may be a file.")],
    method: options.Method = None,
    prior: options.Prior = None,
    save: Annotated[list[str] | None, Option(help="map (the default), mask, overlay, cutout or objects.")] = None,
    click: Annotated[list[str] | None, Option(help="X,Y on the object, or X,Y,0 off it. Repeatable.")] = None,
    box: Annotated[str | None, Option(help="LEFT,TOP,RIGHT,BOTTOM around the object.")] = None,
    hints: Annotated[
        Path | None, Option(help="Clicks and boxes for many photos, as JSON Lines. They are kept.")
    ] = None,
    threshold: Annotated[float, Option(help="Where the object's edge lies in the map, from 0 to 1.")] = 0.5,
    background: Annotated[str | None, Option(help="A colour to lay cutouts on: a name, #rrggbb or R,G,B.")] = None,
    crop: Annotated[bool, Option("--crop", help="Crop cutouts to the object.")] = False,
    margin: Annotated[float, Option(min=0, help="What --crop leaves on each side, as a share of the object.")] = 0.05,
    form: Annotated[str | None, Option("--format", help="png (the default), webp or jpg.")] = None,
    weights: options.Weights = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    batch_size: Annotated[int | None, Option(min=1, help="By default, what suits the device.")] = None,
    workers: options.Workers = None,
    precision: Annotated[str, Option(help="The network's: auto, float32 or bfloat16.")] = "auto",
    compile: Annotated[bool, Option("--compile", help="Compile first, which pays on long GPU runs.")] = False,
    overwrite: options.Overwrite = False,
    report: Annotated[Path | None, Option(help="List the failures in this file, as JSON Lines.")] = None,
) -> None:
    """Write a map, cutout or list of objects for each photo. A rerun does only what is missing or stale.

    \b
    Examples:
      torchsal detect photos -o maps
      torchsal detect cat.jpg -o cat.png --save cutout --crop
      torchsal detect photos -o labels --save objects --hints hints.jsonl
      torchrun --nproc-per-node 4 -m torchsal detect shards -o maps
    """
    from torchsal.batch.corrections import FILE_NAME
    from torchsal.batch.destination import Destination
    from torchsal.batch.inputs import is_list
    from torchsal.batch.rendering import KINDS, Style
    from torchsal.batch.run import Run
    from torchsal.inference.cutouts import as_colour
    from torchsal.inference.hints import Hints
    from torchsal.io.encoding import Format
    from torchsal.io.finding import check_input, has_image_suffix
    from torchsal.io.shards import is_shard
    from torchsal.io.writing import check_output_file, only_over, write_file
    from torchsal.methods import resolve
    from torchsal.runtime.devices import claim_device

    for_cutouts = background is not None or crop
    kinds = list(dict.fromkeys(split(save) or ["cutout" if for_cutouts else "map"]))
    for kind in kinds:
        check_choice("--save", kind, KINDS)
    require("cutout" in kinds or not for_cutouts, "--background and --crop are for cutouts: add --save cutout")
    require(0 <= threshold <= 1, f"--threshold must be from 0 to 1, not {threshold}")
    said = Hints.of([text.split(",") for text in click or ()], box and box.split(","))
    require(said is None or hints is None, "give --hints, or else --click and --box")

    folder, file_name = Path(output), None
    is_photo = len(inputs) == 1 and os.path.isfile(inputs[0]) and not (is_list(inputs[0]) or is_shard(inputs[0]))
    suffix = os.path.splitext(output)[1].lower()
    if (has_image_suffix(output) or suffix in _OTHER_FILES) and not folder.is_dir():
        advice = "or end a folder's name with /"
        require(suffix in _FORMAT_OF, f"cannot write {suffix} files: give {', '.join(_FORMAT_OF)}, {advice}")
        if len(inputs) == 1 and not os.path.isdir(inputs[0]):
            check_input(inputs[0], "file")
        require(is_photo, f"{output} holds one picture: give one photo, {advice}")
        named = _FORMAT_OF[suffix]
        require(
            len(kinds) == 1 and kinds != ["objects"],
            f"{output} holds one picture: give a folder for {', '.join(kinds)}",
        )
        require(form in (None, named), f"{output} does not end as --format {form} does")
        folder, file_name, form = folder.parent, folder.name, named
    chosen_form: Any = form or "png"
    check_choice("--format", chosen_form, get_args(Format))
    style = Style(chosen_form, threshold, as_colour(background), margin if crop else None)

    given: Any = {"weights": weights, "backbone": backbone, "prior": prior, "precision": precision, "compile": compile}
    method, _ = resolve(method, given)
    chosen, reporter, reports = claim_device(device), Reporter(), only_over("report", overwrite)
    if report is not None:
        suffixes = ".jsonl", ".json", ".ndjson", ".log", ".txt", ""
        check_output_file(report, suffixes, reports, [*inputs, folder / FILE_NAME, *filter(None, [hints])])
    run = Run(inputs, Destination(folder, kinds, style, overwrite, file_name), reporter, said or hints)
    model = torchsal.load(method, **given).to(chosen)
    if run.one_off or any(run.new_hints.values()):
        model.require_hints()
    reporter.say(f"{method} on {chosen} in {model.precision}, files: {len(run.jobs)}")
    if (summary := run.finish(model, chosen, batch_size, workers)) is None:
        return
    if report is not None:
        write_file(report, "".join(json.dumps(failure) + "\n" for failure in summary.failures).encode(), reports)
    print(printable(f"{summary}: {output}"))
    raise typer.Exit(1 if summary.failures else 0)


def explain(
    image: Annotated[Path, typer.Argument(help="A photo.")],
    output: Annotated[Path, Option("--output", "-o", help="The figure: a .png, .pdf, .svg or .jpg file.")],
    method: options.Method = None,
    prior: options.Prior = None,
    weights: options.Weights = None,
    backbone: options.Backbone = None,
    device: options.Device = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Draw the steps by which a photo's map came about.

    \b
    Example:
      torchsal explain cat.jpg -o steps.png --method mr
    """
    from torchsal.io.figures import SUFFIXES, save_figure
    from torchsal.io.writing import check_output_file, only_over

    guard = only_over("explanation", overwrite)
    check_output_file(output, SUFFIXES, guard, [image])
    given: Any = {"weights": weights, "backbone": backbone, "prior": prior}
    save_figure(torchsal.explain(image, method, device, **given), output, "explanation", guard)
    print(printable(output))
