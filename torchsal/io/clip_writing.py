"""Write pictures as a video, with the timing and the sound of the clip that they came from."""

import contextlib
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path
from typing import Any

from PIL import Image

from torchsal.errors import FileError, reason
from torchsal.io.clips import open_clip, pyav, start_of
from torchsal.io.stamps import Stamp
from torchsal.io.writing import Guard, new_file

_TICK = Fraction(1, 90_000)
_VIDEO = {
    "mp4": ("libx264", {"crf": "18", "preset": "veryfast"}),
    "webm": ("libvpx-vp9", {"crf": "24", "b": "0", "deadline": "realtime", "cpu-used": "6", "row-mt": "1"}),
}
_SOUND = {"mp4": ("aac", "mp3", "opus"), "webm": ("opus", "vorbis")}
"""What browsers play in each, and is therefore copied. Any other sound is encoded as the first."""
_SAMPLE_RATE = 48_000
_BT709, _LIMITED_RANGE = 1, 1


class ClipWriter:
    """Takes frames in order. WebM keeps their alpha."""

    def __init__(self, container: Any, form: str, source: Any) -> None:
        self.container, self.form, self.source = container, form, source
        self.stream: Any = None
        self.reformatter = pyav().video.reformatter.VideoReformatter()
        self.durations: dict[int, int] = {}
        self.sound: Iterator[Any] = iter(())

    def add(self, picture: Image.Image, time: Fraction, duration: Fraction) -> None:
        """Add an RGB or RGBA picture."""
        if self.stream is None:
            self._start(picture.size, duration)
        context = self.stream.cctx
        frame = pyav().VideoFrame.from_bytes(picture.convert("RGBA").tobytes(), *picture.size)
        frame = self.reformatter.reformat(
            frame, context.width, context.height, context.pix_fmt, dst_colorspace="ITU709", dst_color_range="MPEG"
        )
        frame.pts, frame.time_base = round(time / _TICK), _TICK
        self.durations[frame.pts] = round(duration / _TICK)
        self._mux(self.stream.encode(frame))
        for packet in self.sound:
            is_ahead = packet.pts * packet.time_base > time
            self.container.mux(packet)
            if is_ahead:
                break

    def finish(self) -> None:
        """Write what the encoders hold, and the rest of the sound."""
        self._mux(self.stream.encode())
        for packet in self.sound:
            self.container.mux(packet)

    def _start(self, size: tuple[int, int], duration: Fraction) -> None:
        codec, options = _VIDEO[self.form]
        rate = (1 / duration).limit_denominator(1001)
        self.stream = self.container.add_stream(codec, rate, options, time_base=_TICK)
        context = self.stream.cctx
        context.width, context.height, context.time_base = *size, _TICK
        # H.264 has no odd sizes with halved colour.
        context.pix_fmt = "yuva420p" if self.form == "webm" else "yuv444p" if size[0] % 2 or size[1] % 2 else "yuv420p"
        context.colorspace = context.color_primaries = context.color_trc = _BT709
        context.color_range = _LIMITED_RANGE
        tracks = self.source.streams.audio if self.source is not None else ()
        if own := next((track for track in tracks if track.cctx is not None), None):
            self.sound = self._copied(own) if own.cctx.codec.canonical_name in _SOUND[self.form] else self._encoded(own)

    def _mux(self, packets: list[Any]) -> None:
        for packet in packets:
            packet.duration = self.durations.pop(packet.pts, packet.duration)
            self.container.mux(packet)

    def _copied(self, own: Any) -> Iterator[Any]:
        stream, start = self.container.add_stream_from_template(own), round(start_of(self.source) / own.time_base)

        def moved(packet: Any) -> Any:
            packet.stream, packet.pts, packet.dts = stream, packet.pts - start, packet.dts - start
            return packet

        return (moved(packet) for packet in self.source.demux(own) if None not in (packet.pts, packet.dts))

    def _encoded(self, own: Any) -> Iterator[Any]:
        codec, layout = (
            "aac" if self.form == "mp4" else "libopus",
            "mono" if own.cctx.layout.nb_channels == 1 else "stereo",
        )
        stream = self.container.add_stream(codec, _SAMPLE_RATE, layout=layout)

        def packets() -> Iterator[Any]:
            # Containers round their times, so all but the first are counted in samples.
            position = None
            for frame in self.source.decode(own):
                if position is None:
                    position = max(round(((frame.time or 0) - start_of(self.source)) * frame.sample_rate), 0)
                frame.pts, frame.time_base = position, Fraction(1, frame.sample_rate)
                position += frame.samples
                yield from stream.encode(frame)
            yield from stream.encode()

        return packets()


@contextlib.contextmanager
def new_clip(path: Path, stamp: Stamp, guard: Guard, sound_from: str | None) -> Iterator[ClipWriter]:
    """Write an .mp4 or .webm file, which appears only once it is whole. Of its source it keeps no metadata."""
    av, form = pyav(), path.suffix[1:].lower()
    with (
        contextlib.nullcontext() if sound_from is None else open_clip(sound_from) as source,
        new_file(path, guard, durable=True) as file,
    ):
        try:
            with av.open(file, "w", form) as container:
                container.metadata["comment"] = str(stamp)
                yield (writer := ClipWriter(container, form, source))
                writer.finish()
        except av.FFmpegError as error:
            raise FileError(f"cannot write {path}: {reason(error)}") from error
