"""What several commands share."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from torchsal.errors import TorchsalError
from torchsal.runtime.progress import Reporter

Inputs = Annotated[list[str], Argument(help="Images, videos, folders, .txt files that list paths, and .tar shards.")]
Method = Annotated[
    str | None,
    Option(
        help="dinov2 (the default), dinov2-fast, dinov2-fine, dino, dino-fast, paper, paper-low, paper-high, "
        "mr, mfmr, sr or ft."
    ),
]
Weights = Annotated[Path | None, Option(help="A local .pth or .safetensors file, in place of the download.")]
Backbone = Annotated[str | None, Option(help="vgg19 (the default) or vgg16, for the paper's methods.")]
Prior = Annotated[str | None, Option(help="supervised (the default), label-free, or a file made by `torchsal fit`.")]
Device = Annotated[str | None, Option(help="cpu, cuda, cuda:N or mps. By default, a CUDA GPU if there is one.")]
Workers = Annotated[
    int | None, Option(min=1, max=256, help="Threads for files. By default, one for each core, up to 16.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace files that are not this command's own earlier output.")]
MaskKind = Annotated[str, Option(help="auto, ids or graded: what the masks' values are.")]


def split(values: Iterable[str] | None) -> list[str]:
    """Take an option that is repeated, or that holds several values between commas."""
    return [part.strip() for value in values or () for part in value.split(",")]


class Failures:
    """Names each failure as it comes, and then sets the exit status."""

    def __init__(self) -> None:
        self.named: set[str] = set()

    def __call__(self, path: object, error: TorchsalError) -> None:
        """Name a failure, once."""
        if str(error) not in self.named:
            Reporter().error(error)
        self.named.add(str(error))

    def exit(self) -> None:
        """End the command."""
        raise typer.Exit(1 if self.named else 0)
