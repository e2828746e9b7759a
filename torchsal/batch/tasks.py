"""What a worker does with each photo of a run."""

import hashlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from torchsal.batch.destination import Destination
from torchsal.batch.naming import Job
from torchsal.batch.rendering import render
from torchsal.inference.photos import Result
from torchsal.inference.stream import Task
from torchsal.io.decoding import Encoded, reading
from torchsal.io.stamps import Stamp, state_of
from torchsal.io.writing import write_file


@dataclass(kw_only=True)
class Saving(Task):
    """A photo, whose outputs a worker renders. Its outcome is whether anything was found."""

    destination: Destination
    job: Job
    content: str = ""
    replaces: bool = False

    def rendered(self, result: Result, stamp: Stamp, name: str) -> bytes:
        """Give the content of one output."""
        return render(result, self.destination.style, stamp, name, self.hints)


@dataclass(kw_only=True)
class SavingFile(Saving):
    """A photo in a file, whose outputs the worker also writes."""

    kinds: list[str]
    state: str = ""

    def read(self) -> Encoded:
        """Read the file once, so that the stamp names the very bytes that are decoded."""
        with reading(self.name):
            self.state, content = state_of(self.name), Path(self.name).read_bytes()
        self.content = hashlib.sha256(content).hexdigest()
        return Encoded(self.name, content)

    def use(self, result: Result) -> bool:
        """Write the outputs."""
        outputs = self.destination.outputs(self.job)
        for kind in self.kinds:
            stamp = self.destination.stamp(self.job, kind, self.hints, self.content, self.state)
            self.replaces |= os.path.lexists(outputs[kind])
            guard = self.destination.guard(self.job, kind, self.content)
            write_file(outputs[kind], self.rendered(result, stamp, self.job.source.name), guard)
        return result.confidence > 0


@dataclass(kw_only=True)
class SavingMember(Saving):
    """A photo in a shard, whose outputs wait for their turn in the output shard."""

    member: str
    stem: str
    outputs: dict[str, bytes] = field(default_factory=dict)

    def read(self) -> Any:
        """Note the member's digest."""
        self.content = hashlib.sha256(self.image.content).hexdigest()
        return self.image

    def use(self, result: Result) -> bool:
        """Render the outputs."""
        for kind, ending in self.destination.endings.items():
            stamp = Stamp(kind, self.destination.recipes[kind], self.content)
            self.outputs[self.stem + ending] = self.rendered(result, stamp, self.member)
        return result.confidence > 0
