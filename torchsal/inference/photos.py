"""What comes before and after a model for each photo. A batch shares only the step between."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.inference.hints import Box, Hints, Points
from torchsal.io.images import ImageLike, Photo, read_photo
from torchsal.methods.base import Detector, Prediction
from torchsal.runtime.devices import send, working_on


@dataclass(frozen=True)
class Prepared:
    """A photo that is ready for a model, with as little of it as its result needs."""

    size: tuple[int, int]
    window: Box
    """The part that the model sees."""
    box: Box
    """The part that the object may lie in."""
    working: Tensor
    hints: Tensor | None
    guide: Tensor | None
    alpha: Tensor | None
    photo: Photo | None
    clicks: Points

    @property
    def whole_bytes(self) -> int:
        """The size of what it holds at the photo's own resolution."""
        held = (self.alpha, self.photo and self.photo.pixels, self.photo and self.photo.own)
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))


@dataclass(frozen=True)
class Result:
    """What was found in one photo."""

    saliency: Tensor
    """(H, W) float32 in [0, 1]."""
    confidence: float
    """An estimate of the map's IoU with the truth. It is 0 if nothing was found."""
    photo: Photo | None
    """Only if `prepare` was asked to keep it."""
    clicks: Points = ()
    """Those on an object, which is therefore no speck."""


def prepare(model: Detector, image: ImageLike, hints: Hints | None = None, keep_photo: bool = False) -> Prepared:
    """Decode an image, once, and shrink it or the window around its box."""
    if isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.dtype != torch.uint16:
        photo = Photo(model.as_bytes(image[None], wait=True)[0][0])
    else:
        photo = read_photo(image, own_colours=keep_photo)
    _, height, width = photo.pixels.shape
    said = hints or Hints()
    left, top, right, bottom = window = said.window(height, width)
    seen = photo.pixels[None, :, top:bottom, left:right]
    return Prepared(
        (height, width),
        window,
        said.within(height, width),
        model.shrink(seen).contiguous(),
        None if hints is None else hints.drawn(window, model.settings.working_size),
        model.guide(seen, (bottom - top, right - left)),
        photo.alpha,
        photo if keep_photo else None,
        said.positive_clicks,
    )


def predict(model: Detector, device: torch.device, batch: Sequence[Prepared]) -> Prediction:
    """Queue a batch on a device, without waiting for it."""
    working, hints = send([prepared.working for prepared in batch], device), None
    if given := [prepared.hints for prepared in batch if prepared.hints is not None]:
        hints = send([torch.zeros_like(given[0]) if p.hints is None else p.hints for p in batch], device)
    return model.coarse(working, hints)


def finish(model: Detector, prepared: Prepared, scores: Tensor, confidence: Tensor) -> Result:
    """Bring one photo's (1, S, S) scores to its own size, on their device."""
    (height, width), (left, top, right, bottom) = prepared.size, prepared.window
    saliency = model.enlarge(scores[None], (bottom - top, right - left), prepared.guide)[0, 0]
    if prepared.box != (0, 0, width, height):
        x0, y0, x1, y1 = prepared.box
        saliency = F.pad(saliency[y0 - top : y1 - top, x0 - left : x1 - left], (x0, width - x1, y0, height - y1))
    if prepared.alpha is not None:
        saliency = saliency.mul_(prepared.alpha.to(saliency.device)).div_(255)
    return Result(saliency, float(confidence), prepared.photo, prepared.clicks)


def predict_one(
    model: Detector, device: torch.device, image: ImageLike, hints: Hints | None = None, keep_photo: bool = False
) -> Result:
    """Take one image through all three steps."""
    prepared = prepare(model, image, hints, keep_photo)
    with working_on(device):
        scores, confidence = predict(model, device, [prepared])
    return finish(model, prepared, scores[0], confidence[0])
