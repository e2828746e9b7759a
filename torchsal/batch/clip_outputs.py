"""Write a clip's outputs: a video for overlays and cutouts, and a folder of frames for each other kind."""

import contextlib
import dataclasses
import functools
import json
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torchsal.batch.clip_sources import Clip, ClipFrame, FrameFolder
from torchsal.batch.corrections import Corrections
from torchsal.batch.destination import Destination
from torchsal.batch.naming import Job
from torchsal.batch.rendering import KINDS, WHITE, render
from torchsal.errors import FileError
from torchsal.inference.photos import Pending, Predicted, as_photo, finish
from torchsal.inference.prompting import Prompter
from torchsal.inference.video import Choice, Picture, VideoPredictor
from torchsal.io.clip_writing import new_clip
from torchsal.io.decoding import reading
from torchsal.io.finding import exists
from torchsal.io.stamps import Stamp, is_whole, parse_stamp, place_of, read_stamp
from torchsal.io.text import name_key
from torchsal.io.writing import hidden_folder, writing
from torchsal.runtime.progress import Reporter


class ClipOutputs:
    """Those of one clip. Building it finds which are missing or stale, and raises if one of them must stay."""

    def __init__(
        self, clip: Clip, destination: Destination, choice: Choice | None, corrections: Corrections | None
    ) -> None:
        self.clip, self.destination, self.choice = clip, destination, choice
        self.job, self.folder = Job(clip.source, clip.stem), destination.folder / clip.stem
        self.corrected = corrections.below(clip.stem) if corrections and isinstance(clip, FrameFolder) else {}
        with reading(clip.source.path):
            self.state, found = clip.state(), {kind: self._earlier(kind) for kind in destination.endings}
            known = (stamp.content for stamp, _ in found.values() if stamp and stamp.state == self.state)
            self.content = next(known, None) or clip.content()
        self.kinds = [kind for kind, earlier in found.items() if self._is_stale(kind, *earlier)]
        self.former = {name for kind in self.kinds for name in found[kind][1]}
        self.replaces = any(found[kind][0] for kind in self.kinds)

    def path(self, kind: str) -> Path:
        """Give a kind's video, or the hidden list that vouches for its frames."""
        if not KINDS[kind].needs_photo:
            return self.folder / f".torchsal-frames{self.destination.endings[kind]}.list"
        form = "webm" if kind == "cutout" and self.destination.style.background is None else "mp4"
        return self.destination.folder / (self.destination.file_name or f"{self.clip.stem}.{kind}.{form}")

    def stamp(self, kind: str) -> Stamp:
        """Give the stamp of one kind."""
        shaping = self.choice, self.corrected, getattr(self.clip, "rate", None)
        return self.destination.stamp(self.job, kind, shaping, self.content, self.state)

    def write(self, video: VideoPredictor, reporter: Reporter) -> None:
        """Make the outputs. Nothing appears before the last frame is done."""
        names: dict[str, list[str]] = {kind: [] for kind in self.kinds if not KINDS[kind].needs_photo}
        with writing(self.folder), contextlib.ExitStack() as stack:
            staged = stack.enter_context(hidden_folder(self.folder.parent))
            writers = {
                kind: stack.enter_context(
                    new_clip(self.path(kind), self.stamp(kind), self._guard(kind), self.clip.sound)
                )
                for kind in self.kinds
                if kind not in names
            }
            draw = functools.partial(self._draw, video, staged, {kind: self.stamp(kind) for kind in self.kinds})
            drawn = video.workers.map(
                draw, self._predicted(video, bool(writers)), weigh=lambda item: 4 * item[1].whole_bytes
            )
            for frame, pictures in reporter.track(drawn, "detecting", self.clip.count(), "frames"):
                for kind, writer in writers.items():
                    writer.add(pictures[kind], frame.time, frame.duration)
                for kind, listed in names.items():
                    listed.append(frame.stem + self.destination.endings[kind])
            if names:
                self._switch(staged, names)

    def _predicted(self, video: VideoPredictor, keep_photo: bool) -> Iterator[tuple[ClipFrame, Pending, Predicted]]:
        queues: list[deque[ClipFrame]] = []

        def frames() -> Iterator[Picture]:
            """Only the first call's frames get maps."""
            queues.append(queue := deque[ClipFrame](maxlen=0 if queues else None))
            return (queue.append(frame) or frame.picture for frame in self.clip.frames())  # type: ignore[func-returns-value]

        for pending, predicted in video.maps(frames, self.choice, keep_photo, as_floats=False):
            yield queues[0].popleft(), pending, predicted

    def _draw(
        self, video: VideoPredictor, staged: Path, stamps: dict[str, Stamp], item: tuple[ClipFrame, Pending, Predicted]
    ) -> tuple[ClipFrame, dict[str, Any]]:
        (frame, pending, predicted), style, pictures = item, self.destination.style, {}
        if (hints := self.corrected.get(name_key(frame.name))) is None:
            result = finish(video.predictor, pending, predicted)
        else:
            result = Prompter(video.predictor, video.device, as_photo(video.predictor, frame.picture, True)).result(
                hints
            )
        for kind, stamp in stamps.items():
            if KINDS[kind].needs_photo:
                # Only WebM has alpha.
                background = None if self.path(kind).suffix.lower() == ".webm" else style.background or WHITE
                pictures[kind] = KINDS[kind].render(
                    result, dataclasses.replace(style, format="png", background=background)
                )
                continue
            if frame.origin is not None:
                stamp = Stamp(kind, stamp.recipe, *frame.origin, stamp.via)
            content = render(result, style, stamp, f"{self.clip.stem}/{frame.name}", hints, one_off=False)
            (staged / (frame.stem + self.destination.endings[kind])).write_bytes(content)
        return frame, pictures

    def _switch(self, staged: Path, names: dict[str, list[str]]) -> None:
        """A new folder appears at once. In one that is there, a kind's list goes first and comes back last."""
        lists = {self.path(kind).name: {"stamp": str(self.stamp(kind)), "frames": names[kind]} for kind in names}
        for name, fields in lists.items():
            (staged / name).write_text(json.dumps(fields))
        if not exists(self.folder):
            staged.rename(self.folder)
            return
        for kind, listed in names.items():
            for path in filter(exists, (self.folder / name for name in listed)):
                self._check_frame(kind, path)
        new = [name for listed in names.values() for name in listed]
        for name in *lists, *(name for name in self.former.difference(new) if read_stamp(self.folder / name)):
            (self.folder / name).unlink(missing_ok=True)
        for name in *new, *lists:
            (staged / name).replace(self.folder / name)

    def _check_frame(self, kind: str, path: Path) -> None:
        """A frame of a folder was made from a file of its own."""
        stamp = read_stamp(path)
        if stamp and stamp.kind == kind and (path.name in self.former or stamp.place in self._frame_places):
            return
        self._guard(kind)(path)

    @functools.cached_property
    def _frame_places(self) -> set[str]:
        return {place_of(path) for path, _ in getattr(self.clip, "files", ())}

    def _guard(self, kind: str) -> Any:
        return self.destination.guard(self.job, kind, self.content)

    def _earlier(self, kind: str) -> tuple[Stamp | None, list[str]]:
        """Give the stamp of a kind's earlier output, and the names of its frames."""
        if KINDS[kind].needs_photo:
            return read_stamp(self.path(kind)), []
        with contextlib.suppress(OSError, ValueError, KeyError, TypeError, AttributeError):
            fields = json.loads(self.path(kind).read_bytes())
            return parse_stamp(fields["stamp"].encode()), [os.path.basename(name) for name in fields["frames"]]
        return None, []

    def _is_stale(self, kind: str, found: Stamp | None, names: list[str]) -> bool:
        expected = self.stamp(kind)
        if KINDS[kind].needs_photo and exists(self.path(kind), "write"):
            self._guard(kind)(self.path(kind))
        elif not KINDS[kind].needs_photo and exists(self.folder, "write") and not self.folder.is_dir():
            raise FileError(f"cannot write the frames of {self.clip.source.path} to {self.folder}: it is a file")
        elif (
            found and found.content != self.content and found.place != expected.place and not self.destination.overwrite
        ):
            raise FileError(
                f"{self.folder} was made from another clip than {self.clip.source.path}: "
                "choose another output folder, or --overwrite replaces it"
            )
        paths = (self.folder / name for name in names)
        return found is None or found[:3] != expected[:3] or not all(p.is_file() and is_whole(p) for p in paths)
