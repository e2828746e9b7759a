"""`torchsal detect`, `torchsal explain` and `torchsal onnx`."""

from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any, cast, get_args

import typer
from typer import Option

import torchsal
from torchsal.cli import options
from torchsal.cli.options import split
from torchsal.errors import check_choice, printable, require
from torchsal.runtime.progress import Reporter


def detect(
    inputs: options.Inputs,
    output: Annotated[str, Option("--output", "-o", help="The folder to write to; for one photo, it may be a file.")],
    method: options.Method = None,
    prior: options.Prior = None,
    save: Annotated[list[str] | None, Option(help="map (the default), mask, overlay, cutout or objects.")] = None,
    click: Annotated[list[str] | None, Option(help="X,Y on the object, or X,Y,0 off it. Repeatable.")] = None,
    box: Annotated[str | None, Option(help="LEFT,TOP,RIGHT,BOTTOM around the object.")] = None,
    frame: Annotated[int, Option(min=0, help="The frame of a clip that --click and --box are on.")] = 0,
    clips: Annotated[bool, Option("--clips", help="Also take the video files that lie among photos.")] = False,
    sequence: Annotated[bool, Option("--sequence", help="Take each folder's photos as the frames of a clip.")] = False,
    fps: Annotated[float, Option(min=0.01, max=1000, help="With --sequence, the frames a second.")] = 25,
    hints: Annotated[
        Path | None, Option(help="Clicks and boxes for many photos, as JSON Lines. They are kept.")
    ] = None,
    masks: Annotated[Path | None, Option(help="A folder of your own masks, to refine in place of detecting.")] = None,
    mask_kind: options.MaskKind = "auto",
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
    """Write a map, cutout or list of objects for each photo or clip. A rerun does only what is missing or stale.

    \b
    Examples:
      torchsal detect photos -o maps
      torchsal detect cat.jpg -o cat.png --save cutout --crop
      torchsal detect photos -o labels --save objects --hints hints.jsonl
      torchsal detect clip.mp4 -o out --save cutout
      torchrun --nproc-per-node 4 -m torchsal detect shards -o maps
    """
    from torchsal.batch.choices import choose_destination
    from torchsal.batch.clip_sources import ClipOptions
    from torchsal.batch.corrections import FILE_NAME
    from torchsal.batch.plan import Plan
    from torchsal.batch.run import Run
    from torchsal.batch.summary import Report
    from torchsal.inference.hints import Hints
    from torchsal.inference.masks import mask_predictor
    from torchsal.inference.models import load_predictor
    from torchsal.io.truth import MaskKind
    from torchsal.methods import resolve
    from torchsal.runtime.devices import claim_device

    destination = choose_destination(
        inputs, output, split(save), form, threshold, background, margin if crop else None, overwrite, sequence
    )
    one_off = Hints.of([text.split(",") for text in click or ()], box and box.split(","))
    require(one_off is None or hints is None, "give --hints, or else --click and --box")
    given: Any = {"weights": weights, "backbone": backbone, "prior": prior, "precision": precision, "compile": compile}
    require(fps > 0, "--fps must be a number")
    check_choice("--mask-kind", mask_kind, get_args(MaskKind))
    require(not masks or not (method or one_off or hints), "with --masks nothing is detected: give no method or hints")
    method, chosen = resolve(method, given)[0], claim_device(device)
    kept: list[str | Path] = [*inputs, destination.folder / FILE_NAME, *filter(None, [hints])]
    listing = None if report is None else Report(report, overwrite, kept)
    own_masks = None if masks is None else (masks, cast(MaskKind, mask_kind))
    clip_options = ClipOptions(clips, sequence, Fraction(fps).limit_denominator(1001), frame)
    run = Run(Plan(inputs, destination, one_off or hints, own_masks, clip_options), Reporter(), listing)
    predictor = load_predictor(method, chosen, given) if masks is None else mask_predictor(prior, chosen)
    if (summary := run.finish(predictor, chosen, batch_size, workers)) is None:
        return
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


def onnx(
    output: Annotated[Path, Option("--output", "-o", help="The .onnx file to write.")],
    method: Annotated[str | None, Option(help="dinov2 (the default), dinov2-fast or dinov2-fine.")] = None,
    prior: options.Prior = None,
    weights: options.Weights = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a method as one ONNX file: uint8 photos of any size in, maps and confidences out.

    \b
    Example:
      torchsal onnx -o model.onnx --method dinov2-fast
    """
    from torchsal.deployment import export_onnx

    export_onnx(output, method, {"prior": prior, "weights": weights}, overwrite)
    print(printable(output))
