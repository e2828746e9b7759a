"""Answer a page's clicks: with a sketch at once, and then with the outputs that `detect` would write."""

import functools
import io
import os
import posixpath
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from torchsal.batch.notes import Making
from torchsal.batch.records import Record
from torchsal.errors import printable
from torchsal.inference.hints import Hints
from torchsal.inference.prompting import Prompter
from torchsal.inference.results import as_picture
from torchsal.io.decoding import Encoded
from torchsal.io.images import read_photo
from torchsal.labelling.outlines import trace
from torchsal.review.catalogue import Catalogue, version_of
from torchsal.review.outputs import Outputs
from torchsal.review.shapes import as_path, shapes_of

AHEAD = 2
"""This many of the next photos are prepared."""
_PHOTOS_KEPT = AHEAD + 3
_SHOWN_SIDE = 4096
_NICENESS = 10


class OpenPhoto:
    """A photo that is decoded and encoded once, by whichever thread first needs it."""

    def __init__(self, catalogue: Catalogue, record: Record, outputs: Outputs, device: torch.device) -> None:
        self.catalogue, self.record, self.outputs, self.device = catalogue, record, outputs, device
        self._lock = threading.Lock()

    def prompter(self) -> Prompter:
        """Decode it."""
        with self._lock:
            return self._prompter

    @functools.cached_property
    def _prompter(self) -> Prompter:
        file = Encoded(self.record.name, self.catalogue.labels.find(self.record).read())
        return Prompter(self.outputs.predictor, self.device, read_photo(file, own_colours=True))

    @functools.cached_property
    def jpeg(self) -> bytes:
        """The photo as displayed, with no metadata."""
        pixels = self.prompter().photo.pixels
        scale = min(_SHOWN_SIDE / max(pixels.shape[1:]), 1)
        size = max(round(pixels.shape[1] * scale), 1), max(round(pixels.shape[2] * scale), 1)
        as_picture(pixels, size).save(content := io.BytesIO(), "JPEG", quality=92)
        return content.getvalue()


class Editor:
    """Sketches have a thread of their own, ahead of those that write outputs and prepare the next photos."""

    def __init__(self, catalogue: Catalogue, device: torch.device, chosen: Making) -> None:
        self.catalogue, self.device, self.lock = catalogue, device, threading.Lock()
        self.outputs_in = functools.cache(lambda name: Outputs(catalogue.labels.folder, name, device, chosen))
        self.photos: dict[tuple[int, str], OpenPhoto] = {}
        self.wanted: list[int] = []
        self.sketching = ThreadPoolExecutor(1)
        self.writing, self.preparing = (ThreadPoolExecutor(1, initializer=_give_way) for _ in range(2))
        # A missing prior or missing weights should end the command, and not fail at the first click.
        self.outputs_in(posixpath.dirname(catalogue.entries[0].file))

    def close(self) -> None:
        """Finish what is being written."""
        for pool in self.sketching, self.preparing, self.writing:
            pool.shutdown(cancel_futures=pool is not self.writing)

    def photo(self, number: int) -> OpenPhoto:
        """Give a photo, and keep it among the last few."""
        record = self.catalogue.record(number)
        with self.lock:
            key, outputs = (number, record.stamp.content), self.outputs_in(posixpath.dirname(record.file))
            self.photos[key] = self.photos.pop(key, OpenPhoto(self.catalogue, record, outputs, self.device))
            if len(self.photos) > _PHOTOS_KEPT:
                del self.photos[next(iter(self.photos))]
            return self.photos[key]

    def prepare(self, numbers: list[int]) -> None:
        """Get the open photo and the next ones ready, in place of any that still wait."""
        self.wanted = numbers[: AHEAD + 1]

        def get_ready(number: int) -> object:
            return number in self.wanted and (self.photo(number).prompter().features, self.photo(number).jpeg)

        for number in self.wanted:
            self.preparing.submit(get_ready, number)

    def state(self, number: int) -> dict[str, Any]:
        """Give a photo's correction and objects, as they are on disk."""
        with self.catalogue.lock:
            record, correction = self.catalogue.record(number), self.catalogue.correction(number)
            revision = self.catalogue.revision(number, record)
        one_off = record.hints if record.one_off else None
        return {
            "name": printable(record.mirrored),
            "width": record.width,
            "height": record.height,
            "confidence": record.confidence,
            "version": version_of(record),
            "revision": revision,
            "hints": correction.hints.as_json() if correction.hints else one_off,
            "status": correction.status,
            "isBehind": record.is_behind(correction.hints),
            "shapes": shapes_of(record),
        }

    def check(self, number: int) -> None:
        """Refuse to keep hints that could never be applied."""
        self.photo(number).outputs.predictor.require_hints()

    def sketch(self, number: int, hints: Hints) -> str:
        """Outline one object from the kept features."""
        photo = self.photo(number)
        photo.outputs.predictor.require_hints()
        levels = self.sketching.submit(photo.prompter().sketch, hints).result()
        scales = photo.record.width / levels.shape[1], photo.record.height / levels.shape[0]
        return as_path(ring * scales for ring in trace(levels > 127, (0, 0), 0.5))

    def write(self, number: int) -> dict[str, Any]:
        """Bring a photo's outputs in line with its correction, and give its state."""

        def catch_up() -> None:
            record, hints = self.catalogue.record(number), self.catalogue.correction(number).hints
            if record.is_behind(hints):
                photo = self.photo(number)
                photo.outputs.write(record, hints, photo.prompter().result(hints))

        self.writing.submit(catch_up).result()
        return self.state(number)


def _give_way() -> None:
    """Only on Linux does a thread have a priority of its own, which torch's threads then inherit."""
    if sys.platform == "linux":
        os.nice(_NICENESS)
