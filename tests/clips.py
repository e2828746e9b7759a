"""Make and read small video files."""

from fractions import Fraction

import av
import numpy as np

from tests.helpers import RED, scene


def moving_disc(count, size=(48, 64)):
    return [scene((20 + 2 * step, 22, 12, RED), size=size)[0].permute(1, 2, 0).numpy() for step in range(count)]


def write_clip(
    path,
    frames,
    codec="libx264",
    layout="yuv420p",
    times=None,
    sound=None,
    colours=("ITU601", "MPEG"),
    turn=None,
    transfer=None,
):
    """Times are in milliseconds, and the sound is a tone in some codec. `turn` is an angle, and whether to mirror.

    With a `transfer`, the pixels are declared to have that and the primaries of BT.2020.
    """
    times = times or [40 * step for step in range(len(frames))]
    with av.open(path, "w", options={"movflags": "faststart"} if str(path).endswith("mp4") else {}) as container:
        container.metadata["location"] = "+48.8584+002.2945/"
        stream = container.add_stream(codec, 25, {} if codec == "mjpeg" else {"crf": "10"}, time_base=Fraction(1, 1000))
        context = stream.cctx
        (context.height, context.width), context.pix_fmt = frames[0].shape[:2], layout
        context.time_base = Fraction(1, 1000)
        context.colorspace, context.color_range = {"ITU601": 6, "ITU709": 1}[colours[0]], 1 + (colours[1] == "JPEG")
        if transfer:
            context.color_trc, context.color_primaries = transfer, 9
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        track = sound and container.add_stream(sound, 48_000, layout="mono")
        for pixels, time in zip(frames, times, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))
            frame = frame.reformat(format=layout, dst_colorspace=colours[0], dst_color_range=colours[1])
            frame.pts, frame.time_base = time, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
        if track:
            tone = np.sin(np.arange(48 * (times[-1] + 40)) * (2 * np.pi * 440 / 48_000), dtype=np.float32) / 2
            samples = av.AudioFrame.from_ndarray(tone[None], "fltp", "mono")
            samples.sample_rate, samples.pts = 48_000, 0
            container.mux(track.encode(samples) + track.encode())


def read_clip(path):
    """Give each frame's time in milliseconds, and its RGBA. Only libvpx's own decoder keeps alpha."""
    with av.open(path) as container:
        stream = container.streams.video[0]
        decoder = av.CodecContext.create("libvpx-vp9", "r") if stream.cctx.codec.name == "vp9" else stream.cctx
        frames = [frame for packet in container.demux(stream) for frame in decoder.decode(packet)]
        return [round(f.pts * stream.time_base * 1000) for f in frames], [f.to_ndarray(format="rgba") for f in frames]


def read_tone(path):
    """Give the sound's seconds and its loudest frequency."""
    with av.open(path) as container:
        samples = np.concatenate([frame.to_ndarray()[0] for frame in container.decode(audio=0)])
    return len(samples) / 48_000, np.abs(np.fft.rfft(samples)).argmax() * 48_000 / len(samples)
