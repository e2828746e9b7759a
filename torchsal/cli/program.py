"""The program: its commands, and how each kind of failure ends it."""

import gc
import sys
import warnings
from typing import Annotated, Any, cast

import typer
from typer import Option

import torchsal
from torchsal.cli.detect import detect, explain, onnx
from torchsal.cli.evaluate import evaluate
from torchsal.cli.fit import fit
from torchsal.cli.labelling import export, review
from torchsal.errors import TorchsalError, UsageError, reason
from torchsal.runtime.progress import Reporter

_OBJECTS_BETWEEN_COLLECTIONS = 100_000

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in detect, review, export, evaluate, explain, fit, onnx:
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"torchsal {torchsal.__version__}")
        raise typer.Exit


@app.callback()
def overview(
    version: Annotated[
        bool, Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Find the salient object in photos.

    \b
    Examples:
      torchsal detect photos -o maps
      torchsal review labels
      torchsal export labels --coco instances.json
      torchsal evaluate masks maps
      torchsal explain cat.jpg -o steps.png
      torchsal fit photos -o prior.safetensors
      torchsal onnx -o model.onnx
    """


def main() -> None:
    """Run the command. The exit status is 0 if all was done, 1 if some or all work failed, and 2 for wrong usage."""
    # Pillow warns of odd metadata in files that it reads well.
    warnings.filterwarnings("ignore", module=r"PIL\.")
    # torch's import makes a great many objects and no garbage. Searching those often only costs time.
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    status: Any
    try:
        status = app(sys.argv[1:] or ["--help"], prog_name="torchsal", standalone_mode=False)
    except typer.TyperException as error:
        Reporter().error(f"{cast(Any, error).format_message()} See torchsal --help.")
        status = 2
    except TorchsalError as error:
        Reporter().error(error)
        status = 2 if isinstance(error, UsageError) else 1
    except OSError as error:
        Reporter().error(f"{error.filename}: {reason(error)}" if error.filename else reason(error))
        status = 1
    if status == 130:
        Reporter().say("interrupted")
    sys.exit(status)
