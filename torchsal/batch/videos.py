"""`detect` for a clip."""

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import Any, Unpack

from torch import Tensor

from torchsal.errors import require
from torchsal.inference.hints import Hints
from torchsal.inference.models import cached_predictor
from torchsal.inference.photos import finish_map
from torchsal.inference.single import Clicks, Sides
from torchsal.inference.video import Choice, Picture, VideoPredictor
from torchsal.io.clips import read_frames
from torchsal.io.images import ImageLike, snapshot
from torchsal.methods import Options
from torchsal.runtime.devices import Device, choose_device
from torchsal.runtime.threads import Workers

_WORKERS = 2
"""More would read further ahead, and so delay the maps of a live source."""


def detect_video(
    source: str | os.PathLike[str] | Iterable[ImageLike],
    method: str | None = None,
    device: Device = None,
    *,
    clicks: Clicks = None,
    box: Sides = None,
    frame: int = 0,
    **options: Unpack[Options],
) -> Iterator[Tensor]:
    """Find the salient object in each frame of a clip, steadily. Maps come in order, at most 16 frames late.

    Args:
        source: A video file, or any iterable of what `detect` takes.
        method: As for `detect`, like the device and the options. Only the `dinov2` methods look across frames.
        clicks: As for `detect`, like the box. They choose the object for the whole clip.
        frame: The one that those are on, counted from 0. An iterable's frames up to it are held in memory.

    Yields:
        (H, W) float32 maps on the CPU.

    Example:
        >>> [tuple(saliency.shape) for saliency in detect_video(["samples/cat.jpg"] * 2, "sr")]
        [(300, 451), (300, 451)]
    """
    hints, device = Hints.of(clicks, box), choose_device(device)
    require(isinstance(frame, int) and frame >= 0, f"frame counts from 0, and is {frame!r}")
    require(hints is not None or frame == 0, "frame says where the clicks or the box are: give those too")
    require(
        isinstance(source, Iterable | os.PathLike)
        and not isinstance(source, bytes | bytearray)
        and not hasattr(source, "read"),
        f"expected a video's path or an iterable of frames, got {type(source).__name__}",
    )
    predictor, choice = cached_predictor(method, device, options), None if hints is None else Choice(hints, frame)
    copies: Any = (
        None if isinstance(source, str | os.PathLike) else list(itertools.tee(map(snapshot, source), 1 + bool(hints)))
    )

    def frames() -> Iterable[Picture]:
        return (each.photo for each in read_frames(source)) if isinstance(source, str | os.PathLike) else copies.pop()

    def maps() -> Iterator[Tensor]:
        with Workers(_WORKERS) as workers:
            found = VideoPredictor(predictor, device, workers).maps(frames, choice, False, True)
            for pending, predicted in found:
                yield finish_map(predictor, pending, predicted.details)

    return maps()
