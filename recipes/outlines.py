"""Draw outlines whose alpha is exact: bodies with limbs, fingers, wires, wheels, holes and fur."""

import cmath
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

from torchsal.fitting.drawing import log_uniform

SUPERSAMPLING = 3


class Outline:
    """One crop's alpha. Points are complex numbers, in pixels of the crop.

    Args:
        rng: A `random.Random`.
        side: The crop's.
        zoom: How much larger than at the working size things are.
    """

    def __init__(self, rng, side, zoom):
        self.rng, self.side, self.zoom = rng, side, zoom
        self.canvas = Image.new("L", (side * SUPERSAMPLING,) * 2)
        self.pen = ImageDraw.Draw(self.canvas)
        self.rim = self.body()

    def alpha(self):
        """Add parts, and give (side, side) uint8."""
        rng, blur = self.rng, log_uniform(self.rng, 0.25, 0.7)
        parts = self.limb, self.fingers, self.wire, self.wheel, self.hole, self.bumps
        for part in rng.choices(parts, (4, 2, 2, 1, 2, 2), k=rng.choice([0, 1, 1, 2, 2, 3, 4])):
            part()
        if (kind := rng.random()) < 0.25:
            self.fur()
        elif kind < 0.5:
            blur = log_uniform(rng, 0.8, 3.3 * self.zoom)
        return np.array(self.canvas.reduce(SUPERSAMPLING).filter(ImageFilter.GaussianBlur(blur)))

    def body(self):
        """Fill a smooth or angular blob whose rim crosses the crop, and list its points and normals in the crop."""
        rng, radius = self.rng, log_uniform(self.rng, 12, 140) * self.zoom
        angles, reach = np.linspace(0, 2 * np.pi, 360, endpoint=False), np.ones(360)
        for lobes in rng.sample(range(2, 16), 4):
            reach += rng.uniform(0, 0.6) / lobes * np.sin(lobes * angles + rng.uniform(0, 2 * np.pi))
        points = radius * reach * np.exp(1j * angles)
        if rng.random() < 0.3:
            corners = [0, *sorted(rng.sample(range(1, 360), rng.randint(3, 14))), 360]
            points = np.interp(np.arange(360), corners, points[np.mod(corners, 360)])
        points = (points.real * log_uniform(rng, 0.6, 1.6) + 1j * points.imag) * self.direction()
        points += self.side * complex(rng.uniform(0.25, 0.75), rng.uniform(0.25, 0.75)) - points[0]
        self.pen.polygon(self.scaled(points), 255)
        normals = -1j * (np.roll(points, -1) - np.roll(points, 1))
        near = np.abs(points - self.side * (0.5 + 0.5j)) < 0.65 * self.side
        return list(zip(points[near].tolist(), (normals / (np.abs(normals) + 1e-9))[near].tolist(), strict=True))

    def limb(self):
        """A tapering leg, or a notch of that shape."""
        (point, normal), is_notch = self.rng.choice(self.rim), self.rng.random() < 0.25
        heading = normal * self.turn(0.6) * (-1 if is_notch else 1)
        width, length = self.size(2.5, 22), self.size(10, 70)
        self.stroke(
            point - heading * width, heading, length + width, width, self.rng.uniform(0.2, 1.1), 255 * (not is_notch)
        )

    def fingers(self):
        (point, normal), width, count = self.rng.choice(self.rim), self.size(2.5, 13), self.rng.randint(2, 5)
        spacing, fan, length = width * self.rng.uniform(1, 2), self.rng.uniform(0, 0.35), width * self.rng.uniform(2, 6)
        for place in np.arange(count) - (count - 1) / 2:
            start = point + 1j * normal * place * spacing - normal * width
            self.stroke(start, normal * cmath.exp(1j * fan * place), length * self.rng.uniform(0.9, 1.4), width, 0.8)

    def wire(self):
        point, normal = self.rng.choice(self.rim)
        self.stroke(point, normal * self.turn(0.8), self.size(15, 90), self.size(0.8, 3), 1)

    def wheel(self):
        (point, normal), radius = self.rng.choice(self.rim), self.size(8, 45)
        centre, tyre = (
            point + normal * radius * self.rng.uniform(-0.3, 0.9),
            radius * self.rng.choice([0.1, 0.2, 0.4, 1]),
        )
        corners = self.scaled([centre - radius * (1 + 1j), centre + radius * (1 + 1j)])
        self.pen.ellipse(corners, None, 255, max(round(tyre * SUPERSAMPLING), 3))
        spokes, start, width = self.rng.choice([0, 3, 5, 8, 14]), self.direction(), self.size(0.5, 2)
        for spoke in range(spokes):
            self.line(centre, centre + radius * start * cmath.exp(2j * math.pi * spoke / spokes), width)

    def hole(self):
        (point, normal), radius = self.rng.choice(self.rim), self.size(3, 22)
        centre, corners = point - normal * (radius + self.size(2, 14)), self.rng.choice([3, 3, 4, 5, 24])
        ring = np.exp(2j * np.pi * np.arange(corners) / corners)
        self.pen.polygon(
            self.scaled(centre + radius * self.direction() * (ring.real + 1j * ring.imag * self.rng.uniform(0.3, 1))), 0
        )

    def bumps(self):
        radius = self.size(1.5, 8)
        for point, normal in self.rng.choices(self.rim, k=self.rng.randint(2, 14)):
            self.stroke(
                point - normal * radius / 2, normal, radius * self.rng.uniform(0.2, 2), 2 * radius, self.rng.random()
            )

    def fur(self):
        rng, length, lean = self.rng, self.size(1.5, 8), self.turn(0.6)
        spread, step = rng.uniform(0.1, 0.6), abs(self.rim[0][0] - self.rim[1 % len(self.rim)][0])
        for point, normal in rng.choices(self.rim, k=round(log_uniform(rng, 60, 900))):
            root = point + normal * complex(-1, rng.uniform(-1, 1) * min(step, 4))
            self.line(
                root, root + normal * lean * self.turn(spread) * rng.expovariate(1 / length), rng.uniform(0.3, 0.9)
            )

    def stroke(self, point, heading, length, width, taper, fill=255):
        """Draw a bent line with round joints, whose width ends at `taper` times its start."""
        bend, steps = self.turn(self.rng.choice([0.02, 0.12])), 6
        for step in range(steps):
            end, radius = point + heading * length / steps, width / 2 * (1 + (taper - 1) * step / (steps - 1))
            self.line(point, end, 2 * radius, fill)
            self.pen.ellipse(self.scaled([end - radius * (1 + 1j), end + radius * (1 + 1j)]), fill)
            point, heading = end, heading * bend * (self.turn(0.7) if self.rng.random() < 0.08 else 1)

    def line(self, start, end, width, fill=255):
        self.pen.line(self.scaled([start, end]), fill, max(round(width * SUPERSAMPLING), 1))

    def size(self, low, high):
        return log_uniform(self.rng, low, high * self.zoom)

    def turn(self, deviation):
        return cmath.exp(1j * self.rng.gauss(0, deviation))

    def direction(self):
        return cmath.exp(2j * math.pi * self.rng.random())

    @staticmethod
    def scaled(points):
        return (np.asarray(points, complex) * SUPERSAMPLING).view(float).tolist()
