"""One photo's clicks and box, in its own pixels."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.ops.hints import BOX_MARGIN, draw_hints, require_pixels

Box = tuple[int, int, int, int]
"""Left, top, right and bottom. As in a slice, the last two are not included."""
Points = tuple[tuple[float, float], ...]

MOST_OBJECTS = 500


@dataclass(frozen=True)
class Hints:
    """What a user says of a photo. Build it with `of`."""

    clicks: tuple[tuple[float, float, bool], ...] = ()
    """Each is x, y and whether it is on the object."""
    box: Box | None = None
    objects: tuple[Hints, ...] | None = None
    """In place of those two: separate objects, each with its own. With none, the photo holds no object."""

    @classmethod
    def of(cls, clicks: Any = None, box: Any = None, objects: Any = None) -> Hints | None:
        """Check clicks of (x, y), or of (x, y, 0) off the object, and a box; or objects. Give None for no hint."""
        if objects is not None:
            require(cls.of(clicks, box) is None, "give objects, or else clicks and a box: each object has its own")
            return cls(objects=_objects(objects))
        try:
            points = [_numbers(click) for click in (() if clicks is None else clicks)]
            sides = None if box is None else _numbers(box)
        except TypeError, ValueError, OverflowError:
            raise UsageError("expected clicks as [(x, y), ...], and a box as (left, top, right, bottom)") from None
        for point in points:
            require(len(point) == 2 or point[2:] in ([0], [1]), "a click is x, y, and then 0 if it is off the object")
        checked = tuple((x, y, on != [0]) for x, y, *on in points)
        require(
            sides is None or len(sides) == 4, f"a box is left, top, right and bottom, not {len(sides or ())} numbers"
        )
        require_pixels(points, sides)
        if sides is None:
            return cls(checked) if checked else None
        left, top, right, bottom = rounded = tuple(map(round, sides))
        require(left < right and top < bottom, f"the box {rounded} holds no pixel: give left, top, right and bottom")
        for x, y, on in checked:
            require(not on or (left <= x < right and top <= y < bottom), f"the click ({x:g}, {y:g}) is outside the box")
        return cls(checked, (left, top, right, bottom))

    def merged(self, other: Hints) -> Hints | None:
        """Add more hints for the same photo."""
        if self.objects is not None and other.objects is not None:
            return Hints(objects=tuple(dict.fromkeys(self.objects + other.objects)))
        require(self.objects is other.objects, "this photo has objects on one line, and clicks or a box on another")
        require(not self.box or not other.box or self.box == other.box, "this photo has another box on an earlier line")
        return Hints.of(dict.fromkeys(self.clicks + other.clicks), self.box or other.box)

    @property
    def positive_clicks(self) -> Points:
        """The x and y of each click on the object."""
        return tuple((x, y) for x, y, on in self.clicks if on)

    def within(self, height: int, width: int) -> Box:
        """Give the part of a photo that the object may lie in, and refuse hints that miss the photo."""
        for own in self.objects or ():
            own.within(height, width)
        outside = f"is outside the {width} x {height} image"
        for x, y, _ in self.clicks:
            require(0 <= x < width and 0 <= y < height, f"the click ({x:g}, {y:g}) {outside}")
        left, top, right, bottom = _clipped(self.box or (0, 0, width, height), height, width)
        require(left < right and top < bottom, f"the box {self.box} {outside}")
        return left, top, right, bottom

    def window(self, height: int, width: int) -> Box:
        """Give the part of a photo to look at."""
        return with_margin(self.within(height, width), BOX_MARGIN, height, width)

    def drawn(self, window: Box, side: int) -> Tensor:
        """Draw the hints of a window as (1, 1, side, side), for a model."""
        left, top, right, bottom = window

        def place(x: float, y: float) -> tuple[float, float]:
            return (x - left) * side / (right - left), (y - top) * side / (bottom - top)

        points = [(place(int(x) + 0.5, int(y) + 0.5), on) for x, y, on in self.clicks]
        points = [(point, on) for point, on in points if min(point) >= 0 and max(point) < side]
        box = None if self.box is None else (*place(*self.box[:2]), *place(*self.box[2:]))
        return draw_hints((side, side), [p for p, on in points if on], [p for p, on in points if not on], box)

    def as_json(self) -> dict[str, Any]:
        """Give the fields of a line in a hints file."""
        if self.objects is not None:
            return {"objects": [own.as_json() for own in self.objects]}
        return {"clicks": [[x, y] if on else [x, y, 0] for x, y, on in self.clicks], "box": self.box and list(self.box)}


def with_margin(box: Box, share: float, height: int, width: int) -> Box:
    """Move each side of a box out by a share of its extent, within a photo."""
    left, top, right, bottom = box
    x, y = math.ceil((right - left) * share), math.ceil((bottom - top) * share)
    return _clipped((left - x, top - y, right + x, bottom + y), height, width)


def _objects(objects: Any) -> tuple[Hints, ...]:
    form = 'expected objects as [{"clicks": [(x, y)]}, {"box": (left, top, right, bottom)}, ...]'
    require(isinstance(objects, list | tuple), form)
    require(len(objects) <= MOST_OBJECTS, f"a photo takes at most {MOST_OBJECTS} objects, not {len(objects)}")
    checked = []
    for fields in objects:
        require(isinstance(fields, dict) and set(fields) <= {"clicks", "box"}, form)
        if (own := Hints.of(**fields)) is None or not (own.box or own.positive_clicks):
            raise UsageError("each object needs a click on it, or a box")
        checked.append(own)
    return tuple(checked)


def _numbers(values: Any) -> list[float]:
    numbers = [float(value) for value in values]
    if isinstance(values, str) or not all(map(math.isfinite, numbers)):
        raise ValueError
    return numbers


def _clipped(box: Box, height: int, width: int) -> Box:
    return max(box[0], 0), max(box[1], 0), min(box[2], width), min(box[3], height)
