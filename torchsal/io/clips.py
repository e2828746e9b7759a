"""Read video files as they are displayed."""

import contextlib
import functools
import math
import os
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from torchsal.errors import UsageError
from torchsal.io.decoding import MAX_PIXELS, reading
from torchsal.io.images import Photo, read_photo

_SUFFIXES = ".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mts", ".m2ts", ".mpg", ".mpeg", ".3gp"
_OPTIONS = {"format_whitelist": "mov,matroska,avi,mpegts,mpeg", "protocol_whitelist": "none"}
"""FFmpeg also reads playlists, which could name any other file or address."""
_UNSPECIFIED, _BT709, _SRGB = 2, 1, 13
_HIGH_DYNAMIC_RANGE = 16, 18
"""The transfer curves PQ and HLG, by their numbers in H.273, like the three above."""
_LEAST_HD_HEIGHT = 720
_MISSING_END_S = 0.25
"""A file whose last packet ends this much before its stated duration was cut short."""


class Frame(NamedTuple):
    """One picture of a clip."""

    photo: Photo
    time: Fraction
    """In seconds from the file's start, like the duration."""
    duration: Fraction


def is_clip(path: str | os.PathLike[str]) -> bool:
    """Say whether a name ends as a video's does."""
    return os.fspath(path).lower().endswith(_SUFFIXES)


@functools.cache
def pyav() -> Any:
    """Give the library."""
    try:
        import av
    except ImportError:
        raise UsageError("video needs the extra [video]: pip install av") from None
    return av


@contextlib.contextmanager
def open_clip(path: str | os.PathLike[str]) -> Iterator[Any]:
    """Give a file's container."""
    av = pyav()
    with contextlib.ExitStack() as stack:
        with reading(path):
            if os.path.exists(path) and not os.path.isfile(path):
                raise OSError("it is not a regular file")
            file = stack.enter_context(open(path, "rb"))
            try:
                container = stack.enter_context(av.open(file, container_options=_OPTIONS))
            except av.FFmpegError, OSError:
                raise OSError("it is not a video, or it is damaged or was cut short") from None
            if _video_of(container) is None:
                raise OSError("it holds no video")
        yield container


def count_frames(path: str | os.PathLike[str]) -> int | None:
    """Give the number of frames that a file states, if it does."""
    with open_clip(path) as container:
        return _video_of(container).frames or None


def start_of(container: Any) -> Fraction:
    """Give the time at which a file starts."""
    return Fraction(container.start_time or 0, pyav().time_base)


def read_frames(path: str | os.PathLike[str]) -> Iterator[Frame]:
    """Yield a file's frames: upright, in sRGB, with square pixels and of one size. A damaged file raises."""
    with open_clip(path) as container, reading(path):
        stream, reformatter, size = _video_of(container), pyav().video.reformatter.VideoReformatter(), None
        start, time, step = start_of(container), None, 1 / Fraction(stream.guessed_rate or 25)
        for frame in _decoded(container, stream):
            size = size or (round(frame.width * Fraction(stream.sample_aspect_ratio or 1)), frame.height)
            if math.prod(size) > MAX_PIXELS:
                raise Image.DecompressionBombError
            pixels = _upright(reformatter.reformat(frame, *size, "rgba", **_colours(frame)).to_ndarray(), frame)
            has_alpha = any(component.is_alpha for component in frame.format.components)
            photo = read_photo(pixels, True) if has_alpha else Photo(torch.from_numpy(pixels).permute(2, 0, 1))
            stated = None if frame.pts is None else frame.pts * Fraction(stream.time_base) - start
            # Some files give no times, or repeat one, and a muxer takes only rising ones.
            time = stated or Fraction() if time is None else stated if stated and stated > time else time + step
            duration = (frame.duration or 0) * Fraction(stream.time_base) or step
            yield Frame(photo, time, duration)
        if size is None:
            raise OSError("it holds no frame")


def _video_of(container: Any) -> Any:
    """Leave out cover pictures."""
    cover = pyav().stream.Disposition.attached_pic
    return next((stream for stream in container.streams.video if not stream.disposition & cover), None)


def _decoded(container: Any, stream: Any) -> Iterator[Any]:
    if stream.cctx is None:
        raise OSError("its video is in a codec that FFmpeg cannot decode")
    # Threads that each take a whole frame would hide a decoder's errors.
    stream.cctx.thread_type, stream.cctx.options = "SLICE", {"err_detect": "explode"}
    end, damaged = Fraction(), OSError("it is damaged, or was cut short")
    try:
        for packet in container.demux():
            if packet.pts is not None:
                end = max(end, (packet.pts + (packet.duration or 0)) * Fraction(packet.time_base))
            for frame in packet.decode() if packet.stream is stream else ():
                if frame.is_corrupt or packet.is_corrupt:
                    raise damaged
                yield frame
    except pyav().FFmpegError:
        raise damaged from None
    stated = Fraction(container.duration or 0, pyav().time_base)
    if end and end + max(_MISSING_END_S, 2 / (stream.average_rate or 25)) < stated:
        raise damaged


def _colours(frame: Any) -> dict[str, Any]:
    options: dict[str, Any] = {"interpolation": "BICUBIC", "threads": 1}
    if frame.colorspace == _UNSPECIFIED:
        # As players guess.
        options["src_colorspace"] = "ITU709" if min(frame.width, frame.height) >= _LEAST_HD_HEIGHT else "ITU601"
    if frame.color_trc in _HIGH_DYNAMIC_RANGE:
        options |= {"dst_color_trc": _SRGB, "dst_color_primaries": _BT709}
    return options


def _upright(pixels: Any, frame: Any) -> Any:
    """Apply the display matrix, which may turn by right angles and mirror."""
    if (matrix := frame.side_data.get("DISPLAYMATRIX")) is not None:
        (a, b, _), (c, d, _), _ = np.frombuffer(matrix, np.int32).reshape(3, 3).tolist()
        pixels, across, down = (pixels.swapaxes(0, 1), c, b) if abs(b) > abs(a) else (pixels, a, d)
        pixels = pixels[:: -1 if down < 0 else 1, :: -1 if across < 0 else 1]
    # As words, which turn several times as fast as bytes.
    return np.ascontiguousarray(pixels.view(np.uint32)).view(np.uint8)
