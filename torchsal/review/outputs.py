"""Write a corrected photo's outputs, just as the run that made them would."""

import dataclasses
from pathlib import Path
from typing import cast, get_args

import torch

from torchsal.batch.destination import Destination
from torchsal.batch.notes import Making, making_of
from torchsal.batch.records import ENDING, Record
from torchsal.batch.rendering import KINDS, Style, render
from torchsal.batch.shard_outputs import replace_members
from torchsal.errors import FileError
from torchsal.inference.hints import Hints
from torchsal.inference.models import cached_predictor
from torchsal.inference.results import Result
from torchsal.io.encoding import Format
from torchsal.io.shards import read_member
from torchsal.io.stamps import read_stamp
from torchsal.io.writing import only_over, write_file
from torchsal.methods import Options

_OBJECTS = "objects"
_KINDS_AND_ENDINGS = dict.fromkeys(
    (name, kind.ending.format(format=form)) for name, kind in KINDS.items() for form in get_args(Format)
)


class Outputs:
    """Those in one folder of a labels folder.

    Args:
        root: The labels folder.
        subfolder: Where the records lie, below it.
        device: Where the model runs.
        chosen: The user's own choice of a method and options, in place of what `detect` noted.
    """

    def __init__(self, root: Path, subfolder: str, device: torch.device, chosen: Making) -> None:
        self.root, folder = root, (root / subfolder).resolve()
        noted = ({kind: making_of(holder, kind) for kind in KINDS} for holder in (folder, *folder.parents))
        self.makings = next((makings for makings in noted if makings[_OBJECTS]), {})
        method, options, self.style = self.makings.get(_OBJECTS) or Making(None, {}, Style())
        # Weights and a prior belong to their method.
        options = {} if chosen.method not in (None, method) else options
        self.predictor = cached_predictor(chosen.method or method, device, Options(options | chosen.options))  # type: ignore[misc]

    def write(self, record: Record, hints: Hints | None, result: Result) -> None:
        """Replace each kind of output that the photo has. Its record comes last, and so vouches for the others."""
        stem, shard, contents = record.output.removesuffix(ENDING), str(self.root / record.file), {}
        for kind, ending in _KINDS_AND_ENDINGS:
            if record.shard is not None:
                is_there = read_member(shard, stem + ending) is not None
            else:
                stamp = read_stamp(self.root / (stem + ending))
                is_there = stamp is not None and (stamp.kind, stamp.content) == (kind, record.stamp.content)
            # A cutout's crop and background cannot be guessed, so without a note it is left to `detect`.
            if is_there and (kind != "cutout" or self.makings.get(kind)):
                contents[stem + ending] = kind, self._rendered(record, hints, result, kind, ending)
        if record.output not in contents:
            raise FileError(f"the objects of {record.name} have changed meanwhile")
        if record.shard is not None:
            replace_members(Path(shard), {name: content for name, (_, content) in contents.items()})
            return
        for name, (kind, content) in contents.items():
            write_file(self.root / name, content, only_over(kind))

    def _rendered(self, record: Record, hints: Hints | None, result: Result, kind: str, ending: str) -> bytes:
        making = self.makings.get(kind)
        style = making.style if making else self.style
        if kind != _OBJECTS:
            style = dataclasses.replace(style, format=cast(Format, ending.rpartition(".")[2]))
        destination = Destination(self.root, [kind], style, overwrite=False)
        destination.follow(self.predictor.recipe())
        stamp = record.stamp._replace(kind=kind, recipe=destination.recipe(kind, record.photo, hints))
        return render(result, style, stamp, record.photo, hints, one_off=False)
