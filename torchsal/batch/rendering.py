"""The kinds of output. Each is one function and one row of `KINDS`."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

from PIL import Image

from torchsal.inference.cutouts import RGB, cut_out
from torchsal.inference.hints import Hints
from torchsal.inference.objects import objects_in
from torchsal.inference.results import Result, as_picture
from torchsal.io.encoding import Format, encode
from torchsal.io.stamps import KEY, Stamp

_OVERLAY_COLOUR = 255, 32, 64
WHITE = 255, 255, 255


@dataclass(frozen=True)
class Style:
    """How outputs look."""

    format: Format = "png"
    threshold: float = 0.5
    background: RGB | None = None
    margin: float | None = None
    """If given, a cutout is cropped to its object with this margin."""


def draw_map(result: Result, style: Style) -> Image.Image:
    """Give the map in 8-bit grey."""
    return result.levels


def draw_mask(result: Result, style: Style) -> Image.Image:
    """Give 255 where the saved map is over the threshold."""
    return draw_map(result, style).point(lambda level: 255 * (level > style.threshold * 255))


def draw_overlay(result: Result, style: Style) -> Image.Image:
    """Tint the photo's salient parts red."""
    assert result.photo is not None
    picture = as_picture(result.photo.pixels)
    picture.paste(_OVERLAY_COLOUR, mask=draw_map(result, style).point(lambda level: level // 2))
    picture.info["dpi"] = result.photo.dpi
    return picture


def draw_cutout(result: Result, style: Style) -> Image.Image:
    """Give the object alone. A JPEG has no transparency, so its background is white unless one is named."""
    return cut_out(
        result, style.threshold, style.background or (WHITE if style.format == "jpg" else None), style.margin
    )


def list_objects(result: Result, style: Style) -> dict[str, Any]:
    """Give the photo's size, its confidence and its objects."""
    (width, height), (confidence, objects) = result.levels.size, objects_in(result, style.threshold)
    records = [
        {"box": o.box, "area": o.area, "score": round(o.score, 4), "segmentation": o.segmentation} for o in objects
    ]
    return {"width": width, "height": height, "confidence": round(confidence, 4), "objects": records}


class Kind(NamedTuple):
    """One kind of output."""

    ending: str
    render: Callable[[Result, Style], Image.Image | dict[str, Any]]
    options: tuple[str, ...] = ()
    """The fields of `Style` that change its content."""
    needs_photo: bool = False


KINDS = {
    "map": Kind(".{format}", draw_map),
    "mask": Kind(".mask.{format}", draw_mask, ("threshold",)),
    "overlay": Kind(".overlay.{format}", draw_overlay, needs_photo=True),
    "cutout": Kind(".cutout.{format}", draw_cutout, ("threshold", "background", "margin"), needs_photo=True),
    "objects": Kind(".objects.json", list_objects, ("threshold",)),
}
ENDINGS = list(dict.fromkeys(kind.ending.format(format=form) for kind in KINDS.values() for form in get_args(Format)))
"""Of every kind of output, in every format."""


def render(result: Result, style: Style, stamp: Stamp, name: str, hints: Hints | None, one_off: bool) -> bytes:
    """Give the content of the output that a stamp names. Only a record says which photo and hints it is of."""
    output = KINDS[stamp.kind].render(result, style)
    if isinstance(output, Image.Image):
        return encode(output, style.format, stamp)
    origin: dict[str, Any] = {KEY: str(stamp), "photo": name}
    if hints is not None:
        origin |= {"hints": hints.as_json()} | ({"one_off": True} if one_off else {})
    return (json.dumps(origin | output) + "\n").encode()
