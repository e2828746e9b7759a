"""Turn what a user asks `detect` for into where and how its outputs go."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import cast, get_args

from torchsal.batch.destination import Destination
from torchsal.batch.inputs import is_list
from torchsal.batch.rendering import KINDS, Style
from torchsal.errors import check_choice, require
from torchsal.inference.cutouts import as_colour
from torchsal.io.clips import is_clip
from torchsal.io.encoding import Format
from torchsal.io.finding import check_input, has_image_suffix
from torchsal.io.shards import is_shard

_FORMAT_OF = {".png": "png", ".webp": "webp", ".jpg": "jpg", ".jpeg": "jpg"}
_OTHER_FILES = ".json", ".pdf", ".psd", ".svg", ".tar", ".zip"
_ADVICE = "or end a folder's name with /"


def choose_destination(
    inputs: Sequence[str],
    output: str,
    kinds: Sequence[str],
    form: str | None,
    threshold: float,
    background: str | None,
    margin: float | None,
    overwrite: bool,
    is_sequence: bool = False,
) -> Destination:
    """Check the options of the same names. An output that is named as a file is one, and a margin asks for a crop."""
    for_cutouts = background is not None or margin is not None
    kinds = list(dict.fromkeys(kinds or ["cutout" if for_cutouts else "map"]))
    for kind in kinds:
        check_choice("--save", kind, KINDS)
    require("cutout" in kinds or not for_cutouts, "--background and --crop are for cutouts: add --save cutout")
    require(0 <= threshold <= 1, f"--threshold must be from 0 to 1, not {threshold}")
    folder, file_name, suffix = Path(output), None, os.path.splitext(output)[1].lower()
    if is_clip(output) and not folder.is_dir():
        require(suffix in (".mp4", ".webm"), f"cannot write {suffix} files: give .mp4 or .webm, {_ADVICE}")
        is_one_clip = len(inputs) == 1 and (is_sequence or is_clip(inputs[0]))
        require(is_one_clip, f"{output} holds one video: give one clip, {_ADVICE}")
        require(kinds in (["overlay"], ["cutout"]), f"{output} holds one video: give --save overlay or --save cutout")
        require(background is None or suffix == ".mp4", "--background gives an .mp4 file")
        folder, file_name = folder.parent, folder.name
    elif (has_image_suffix(output) or suffix in _OTHER_FILES) and not folder.is_dir():
        require(suffix in _FORMAT_OF, f"cannot write {suffix} files: give {', '.join(_FORMAT_OF)}, {_ADVICE}")
        is_photo = len(inputs) == 1 and not (os.path.isdir(inputs[0]) or is_list(inputs[0]) or is_shard(inputs[0]))
        is_photo &= not is_sequence and not is_clip(inputs[0])
        require(is_photo, f"{output} holds one picture: give one photo, {_ADVICE}")
        check_input(inputs[0], "file")
        require(
            len(kinds) == 1 and kinds != ["objects"],
            f"{output} holds one picture: give a folder for {', '.join(kinds)}",
        )
        require(form in (None, _FORMAT_OF[suffix]), f"{output} does not end as --format {form} does")
        folder, file_name, form = folder.parent, folder.name, _FORMAT_OF[suffix]
    check_choice("--format", form := form or "png", get_args(Format))
    return Destination(
        folder, kinds, Style(cast(Format, form), threshold, as_colour(background), margin), overwrite, file_name
    )
