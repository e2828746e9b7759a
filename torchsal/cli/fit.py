"""`torchsal fit`."""

from pathlib import Path
from typing import Annotated, Any, get_args

from typer import Argument, Option

import torchsal
from torchsal.cli import options
from torchsal.errors import check_choice, printable


def fit(
    images: Annotated[list[str], Argument(help="Image files, folders and .txt lists; or a reviewed labels folder.")],
    output: Annotated[Path, Option("--output", "-o", help="The .safetensors file to write.")],
    masks: Annotated[Path | None, Option(help="A folder with masks for some or all of the photos.")] = None,
    method: Annotated[str | None, Option(help="The family to fit for: dinov2 (the default) or dino.")] = None,
    prior: Annotated[str | None, Option(help="Where to start: supervised (the default), label-free or a file.")] = None,
    from_scratch: Annotated[
        bool, Option("--from-scratch", help="Start from nothing. It needs thousands of photos.")
    ] = False,
    adapters: Annotated[bool, Option("--adapters", help="Tune the backbone's last blocks too. It is slower.")] = False,
    backbone: Annotated[str | None, Option(help="From scratch: the hub name of another DINOv2 than ViT-S.")] = None,
    cache: Annotated[Path | None, Option(help="Keep the features in this folder, for later fits too.")] = None,
    max_images: Annotated[int | None, Option(min=1, help="Sample a larger set evenly.")] = None,
    mask_kind: options.MaskKind = "auto",
    weights: options.Weights = None,
    device: options.Device = None,
    workers: options.Workers = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fit a prior to your own photos. After an interruption, the same command goes on.

    \b
    Example:
      torchsal fit photos -o prior.safetensors --masks masks
      torchsal detect photos -o maps --prior prior.safetensors
    """
    from torchsal.io.truth import MaskKind
    from torchsal.io.writing import check_output_file, only_over
    from torchsal.runtime.devices import claim_device

    check_choice("--mask-kind", mask_kind, get_args(MaskKind))
    check_output_file(output, (".safetensors",), only_over("prior", overwrite), filter(None, [weights]))
    failures = options.Failures()
    start: Any = {
        "method": method,
        "prior": prior,
        "from_scratch": from_scratch,
        "adapters": adapters,
        "backbone": backbone,
        "weights": weights,
    }
    reading: Any = {"max_images": max_images, "mask_kind": mask_kind, "workers": workers, "cache": cache}
    fitted = torchsal.fit(
        images, masks, device=claim_device(device), on_error=failures, progress=True, **start, **reading
    )
    fitted.save(output, overwrite)
    print(printable(f"fitted to {fitted.settings['images']} photos: {output}"))
    if scores := fitted.settings.get("held_out"):
        print(f"IoU on {scores['photos']} held-out photos: {scores['before']:.3f} before, {scores['after']:.3f} after")
    failures.exit()
