"""Draw objects whose alpha and foreground are known, on backgrounds from the sample photos."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from benchmarks.timing import SAMPLES

EDGES = "fur", "out of focus", "sharp"
MAGENTA = np.array([255, 0, 255], np.float32)
# A sample, the part of it that has no object, and a tint.
_GROUNDS = (
    (3, (0, 0, 270, 200), (1, 1, 1)),
    (2, (480, 0, 600, 100), (0.5, 1.3, 1)),
    (0, (130, 0, 160, 90), (1, 1.1, 1.2)),
)


def composite(edge, seed, size):
    """Give a uint8 photo of a ball of cat's fur, and its (H, W, 3) foreground and (H, W, 1) alpha as floats."""
    sample, part, tint = _GROUNDS[seed % len(_GROUNDS)]
    ground = (
        np.asarray(Image.open(SAMPLES[sample]).crop(part).resize(size, Image.Resampling.BICUBIC), np.float32) * tint
    )
    foreground = np.asarray(
        Image.open(SAMPLES[1]).crop((20, 0, 440, 300)).resize(size, Image.Resampling.BICUBIC), np.float32
    )
    alpha = np.asarray(_alpha(edge, np.random.default_rng(seed), size), np.float32)[..., None] / 255
    grain = np.random.default_rng(seed).standard_normal(alpha.shape, np.float32) * 1.5
    foreground, ground = ((layer + grain).clip(0, 255).round() for layer in (foreground, ground.astype(np.float32)))
    photo = foreground * alpha + ground * (1 - alpha)
    return photo.round().astype(np.uint8), foreground, alpha


def on_magenta(colours, alpha):
    return colours * alpha + MAGENTA * (1 - alpha)


def _alpha(edge, rng, size):
    scale = max(2400 // size[0], 1)
    width, height = size[0] * scale, size[1] * scale
    canvas = Image.new("L", (width, height))
    pen, centre, phase = ImageDraw.Draw(canvas), complex(width / 2, height / 2), rng.uniform(0, 6)

    def rim(angles):
        return height * 0.33 * (1 + 0.08 * np.sin(3 * angles + phase)) * np.exp(1j * angles)

    pen.polygon([(p.real, p.imag) for p in centre + rim(np.linspace(0, 2 * np.pi, 400))], 255)
    for angle in rng.uniform(0, 2 * np.pi, 2500 * (edge == "fur")):
        root = centre + rim(angle) * 0.99
        tip = root + height * rng.exponential(0.011) * np.exp(1j * (angle + rng.normal(0, 0.35)))
        pen.line([(root.real, root.imag), (tip.real, tip.imag)], 255, max(height // 900, 1))
    radius = {"fur": 0.0003, "out of focus": 0.005, "sharp": 0.0004}[edge] * height
    return canvas.filter(ImageFilter.GaussianBlur(radius)).reduce(scale)
