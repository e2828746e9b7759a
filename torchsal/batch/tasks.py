"""What a worker does with each photo of a run."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path

import torch

from torchsal.batch.destination import Destination
from torchsal.batch.naming import Job
from torchsal.batch.own_masks import OwnMask
from torchsal.batch.rendering import render
from torchsal.inference.results import Result
from torchsal.inference.stream import Task
from torchsal.io.decoding import Encoded, reading
from torchsal.io.masks import read_mask
from torchsal.io.stamps import Stamp, state_of
from torchsal.io.writing import write_file


@dataclass(kw_only=True)
class Saving(Task):
    """A photo, some kinds of whose outputs a worker renders."""

    destination: Destination
    kinds: list[str] = field(default_factory=list)
    content: str = ""
    replaces: bool = False
    is_empty: bool = False


@dataclass(kw_only=True)
class SavingFile(Saving):
    """A photo in a file, whose outputs the worker also writes."""

    job: Job
    one_off: bool
    mask: OwnMask | None
    state: str = ""
    mask_digest: str | None = None

    def read_mask(self) -> torch.Tensor | None:
        """Read the user's own mask, if there is one."""
        if self.mask is None:
            return None
        self.mask_digest = self.mask.digest()
        return torch.from_numpy(read_mask(*self.mask))

    def read(self) -> Encoded:
        """Read the file once, so that the stamp names the very bytes that are decoded."""
        with reading(self.name):
            self.state, content = state_of(self.name), Path(self.name).read_bytes()
        self.content = hashlib.sha256(content).hexdigest()
        return Encoded(self.name, content)

    def use(self, result: Result) -> None:
        """Write the outputs."""
        outputs, self.is_empty = self.destination.outputs(self.job), result.confidence == 0
        for kind in self.kinds:
            stamp = self.destination.stamp(self.job, kind, self.mask_digest or self.hints, self.content, self.state)
            self.replaces |= os.path.lexists(outputs[kind])
            content = render(result, self.destination.style, stamp, self.job.source.name, self.hints, self.one_off)
            write_file(outputs[kind], content, self.destination.guard(self.job, kind, self.content))


@dataclass(kw_only=True)
class SavingMember(Saving):
    """A photo in a shard, whose outputs wait for their turn in the output shard."""

    member: str
    stem: str
    outputs: dict[str, bytes] = field(default_factory=dict)

    def stamp(self, kind: str) -> Stamp:
        """Give the stamp of one kind of output."""
        return Stamp(kind, self.destination.recipe(kind, self.member, self.hints), self.content)

    def use(self, result: Result) -> None:
        """Render the outputs."""
        self.is_empty = result.confidence == 0
        for kind in self.kinds:
            content = render(result, self.destination.style, self.stamp(kind), self.member, self.hints, one_off=False)
            self.outputs[self.stem + self.destination.endings[kind]] = content
