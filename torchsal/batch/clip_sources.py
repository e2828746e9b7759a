"""The clips of a run: video files, and folders of frames."""

import hashlib
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

from torchsal.batch.inputs import Source
from torchsal.batch.naming import name_outputs
from torchsal.errors import FileError, OnError
from torchsal.inference.video import Picture
from torchsal.io.clips import count_frames, is_clip, read_frames
from torchsal.io.decoding import Encoded, reading
from torchsal.io.shards import is_shard
from torchsal.io.stamps import content_of, digest, place_of, state_of


class ClipOptions(NamedTuple):
    """What a user says of a run's clips."""

    in_folders: bool = False
    """Whether those that lie among photos are taken too."""
    sequence: bool = False
    """Whether each folder's photos are the frames of a clip."""
    rate: Fraction = Fraction(25)
    """Their frames a second."""
    frame: int = 0
    """The one that `--click` and `--box` are on."""


class ClipFrame(NamedTuple):
    """One frame, and where its outputs go."""

    picture: Picture
    name: str
    """Below its clip's stem."""
    stem: str
    time: Fraction
    duration: Fraction
    origin: tuple[str, str, str] | None = None
    """Its content, place and state as a stamp has them, if it is a file of its own."""


@dataclass(frozen=True)
class Clip:
    """A video file."""

    source: Source
    stem: str

    @property
    def sound(self) -> str | None:
        """The file that holds its sound."""
        return self.source.path

    def hintable(self) -> list[Source]:
        """List what a file of hints may name."""
        return [self.source]

    def state(self) -> str:
        """Name it by its size and times."""
        return state_of(self.source.path)

    def content(self) -> str:
        """Name it by its bytes."""
        return content_of(self.source.path)

    def count(self) -> int | None:
        """Give the number of frames, if that is known."""
        return count_frames(self.source.path)

    def frames(self) -> Iterator[ClipFrame]:
        """Yield them in order."""
        for number, (photo, time, duration) in enumerate(read_frames(self.source.path)):
            yield ClipFrame(photo, f"{number:06}", f"{number:06}", time, duration)


@dataclass(frozen=True)
class FrameFolder(Clip):
    """A folder of frames. Each has its path and the stem of its outputs."""

    files: tuple[tuple[str, str], ...]
    rate: Fraction

    @property
    def sound(self) -> None:
        """It has none."""

    def hintable(self) -> list[Source]:
        """List what a file of hints may name: the whole clip, or one frame alone."""
        frames = (Source(path, f"{self.stem}/{os.path.basename(path)}", self.source.via) for path, _ in self.files)
        return [self.source, *frames]

    def state(self) -> str:
        """Name it by its frames' sizes and times."""
        return digest([state_of(path) for path, _ in self.files])

    def content(self) -> str:
        """Name it by its frames' names and bytes."""
        return digest([(stem, content_of(path)) for path, stem in self.files], length=64)

    def count(self) -> int:
        """Give the number of frames."""
        return len(self.files)

    def frames(self) -> Iterator[ClipFrame]:
        """Yield them in order."""
        for number, (path, stem) in enumerate(self.files):
            with reading(path):
                state, content = state_of(path), Path(path).read_bytes()
            origin = hashlib.sha256(content).hexdigest(), place_of(path), state
            timing = number / self.rate, 1 / self.rate
            yield ClipFrame(Encoded(path, content), os.path.basename(path), stem, *timing, origin)


def take_clips(sources: Sequence[Source], options: ClipOptions, on_error: OnError) -> tuple[list[Clip], list[Source]]:
    """Tell the clips from the photos and shards."""
    videos, others, folders = [], [], defaultdict(list)
    for source in sources:
        if is_clip(source.name):
            videos.append(source)
        elif options.sequence and not is_shard(source.name):
            folders[os.path.dirname(os.path.abspath(source.path))].append(source)
        else:
            others.append(source)
    clips = [Clip(*job) for job in name_outputs(videos, ["/"], on_error)]
    for folder, frames in folders.items():
        stem = posixpath.dirname(frames[0].name) or os.path.basename(folder)
        if owner := next((clip for clip in clips if clip.stem == stem), None):
            message = (
                f"{folder} would share its outputs with {owner.source.path}: give a folder above both as the input"
            )
            on_error(folder, FileError(message))
            continue
        files = [(job.source.path, posixpath.basename(job.stem)) for job in name_outputs(frames, [""], on_error)]
        files.sort(key=lambda file: _natural(os.path.basename(file[0])))
        clips.append(FrameFolder(Source(folder, stem, frames[0].via), stem, tuple(files), options.rate))
    return clips, others


def _natural(name: str) -> list[int | str]:
    """Order "9.png" before "10.png"."""
    return [int(part) if place % 2 else part.casefold() for place, part in enumerate(re.split(r"([0-9]+)", name))]
