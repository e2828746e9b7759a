"""One image in, and its map, objects or cutout out. The model is kept for the next call."""

from collections.abc import Sequence
from typing import Any, Unpack

from PIL import Image
from torch import Tensor

from torchsal.errors import require
from torchsal.inference.cutouts import MARGIN, Colour, as_colour, cut_out
from torchsal.inference.hints import Hints
from torchsal.inference.masks import as_mask, mask_predictor, refine_mask
from torchsal.inference.models import cached_predictor
from torchsal.inference.objects import Objects, objects_in
from torchsal.inference.photos import as_photo, predict_map, predict_one
from torchsal.inference.prompting import Prompter
from torchsal.inference.results import Result
from torchsal.io.images import ImageLike
from torchsal.methods import Options
from torchsal.runtime.devices import Device, choose_device, ignoring_default_device

Clicks = Sequence[Sequence[float]] | None
Sides = Sequence[float] | None


@ignoring_default_device
def detect(
    image: ImageLike,
    method: str | None = None,
    device: Device = None,
    *,
    clicks: Clicks = None,
    box: Sides = None,
    **options: Unpack[Options],
) -> Tensor:
    """Find the salient object in one image.

    Args:
        image: A path, bytes, a file object, a PIL image, an (H, W, C) array or a (C, H, W) tensor.
        method: As for `load`.
        device: Where to run. By default, the GPU if there is one.
        clicks: (x, y) pixels on each wanted object, and (x, y, 0) pixels off them.
        box: Left, top, right and bottom, in pixels, around the wanted object.
        options: As for `load`.

    Returns:
        (H, W) float32 in [0, 1]: on a tensor's own device, and otherwise on the CPU.

    Example:
        >>> detect("samples/cat.jpg", method="mr").shape
        torch.Size([300, 451])
    """
    hints, device = Hints.of(clicks, box), choose_device(device)
    return predict_map(cached_predictor(method, device, options), device, image, hints)


@ignoring_default_device
def find_objects(
    image: ImageLike,
    method: str | None = None,
    device: Device = None,
    *,
    clicks: Clicks = None,
    box: Sides = None,
    objects: Sequence[dict[str, Any]] | None = None,
    threshold: float = 0.5,
    **options: Unpack[Options],
) -> Objects:
    """Give a photo's confidence, and its objects, best first. The arguments are those of `detect`.

    `objects` asks for separate ones, even where they touch. Each is a dictionary of its own `clicks`, `box` or both,
    and gives one object, in the same order.

    Example:
        >>> len(find_objects("samples/coffee.jpg").objects)
        1
    """
    return objects_in(_result(image, method, device, Hints.of(clicks, box, objects), options), threshold)


@ignoring_default_device
def cutout(
    image: ImageLike,
    method: str | None = None,
    device: Device = None,
    *,
    clicks: Clicks = None,
    box: Sides = None,
    mask: Any = None,
    threshold: float = 0.5,
    background: Colour | None = None,
    crop: bool = False,
    margin: float = MARGIN,
    **options: Unpack[Options],
) -> Image.Image:
    """Remove an image's background.

    Args:
        image: As for `detect`, like the method, the device, the clicks and the box.
        mask: A mask or map of your own over the whole frame, as a file, image, array or tensor. It is refined in
            place of detecting anything, so the only option that applies is `prior`.
        threshold: Where the object's edge lies in the map.
        background: A colour to lay the object on: a name, "#rrggbb", or red, green and blue from 0 to 255.
        crop: Whether to cut the frame down to the object. With no object, it stays whole.
        margin: What a crop leaves on each side, as a share of the object's extent.
        options: As for `load`.

    Returns:
        An RGBA image, or an RGB one with a background.

    Example:
        >>> cutout("samples/coffee.jpg").mode
        'RGBA'
    """
    colour = as_colour(background)
    if mask is None:
        result = _result(image, method, device, Hints.of(clicks, box), options, keep_photo=True)
    else:
        others = [method, clicks, box, *(value for name, value in options.items() if name != "prior")]
        require(
            all(value is None for value in others),
            "with a mask nothing is detected: give no method, hint or option but prior",
        )
        predictor = mask_predictor(options.get("prior"), choose_device(device))
        # The threshold says where the edge lies in the user's map, and the refined one has it at a half.
        result, threshold = refine_mask(predictor, as_photo(predictor, image, True), as_mask(mask) > threshold), 0.5
    return cut_out(result, threshold, colour, margin if crop else None)


def _result(
    image: ImageLike,
    method: str | None,
    device: Device,
    hints: Hints | None,
    options: Options,
    keep_photo: bool = False,
) -> Result:
    device = choose_device(device)
    predictor = cached_predictor(method, device, options)
    if hints is not None and hints.objects is not None:
        return Prompter(predictor, device, as_photo(predictor, image, keep_photo)).result(hints)
    return predict_one(predictor, device, image, hints, keep_photo)
