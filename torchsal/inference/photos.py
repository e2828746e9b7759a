"""Take any image to the predictor, and bring its result back. A batch shares only the step between."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from torchsal.inference.hints import Hints, Points
from torchsal.inference.predictor import Prediction, Predictor, Prepared
from torchsal.io.images import ImageLike, Photo, read_photo
from torchsal.methods.dinov2.refiner import Refiner
from torchsal.runtime.devices import send, working_on


@dataclass(frozen=True)
class Pending:
    """A photo that waits for the network."""

    prepared: Prepared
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
    refiner: Refiner | None = None
    """The one that made the map, if one did."""


def as_photo(predictor: Predictor, image: ImageLike, own_colours: bool) -> Photo:
    """Decode an image. An RGB tensor stays on its device."""
    if isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.dtype != torch.uint16:
        return Photo(predictor.input_checks.as_bytes(image[None], wait=True)[0][0])
    return read_photo(image, own_colours)


def prepare(predictor: Predictor, image: ImageLike, hints: Hints | None = None, keep_photo: bool = False) -> Pending:
    """Decode an image, once, and prepare it."""
    photo = as_photo(predictor, image, keep_photo)
    prepared = predictor.prepare(photo.pixels[None], hints)
    return Pending(prepared, photo.alpha, photo if keep_photo else None, hints.positive_clicks if hints else ())


def predict(predictor: Predictor, device: torch.device, batch: Sequence[Pending]) -> Prediction:
    """Queue a batch on a device, without waiting for it."""
    hints = [pending.prepared.hints for pending in batch]
    given = next((part for part in hints if part is not None), None)
    joined = None if given is None else torch.cat([torch.zeros_like(given) if part is None else part for part in hints])
    with working_on(device):
        return predictor.run(send([pending.prepared.working for pending in batch], device), joined)


def finish(predictor: Predictor, pending: Pending, scores: Tensor, confidence: Tensor) -> Result:
    """Bring one photo's (1, S, S) scores to its own size, on their device."""
    saliency = predictor.finish(pending.prepared, scores[None])[0, 0]
    if pending.alpha is not None:
        saliency = saliency.mul_(pending.alpha.to(saliency.device)).div_(255)
    refiner = getattr(predictor.network, "refiner", None)
    return Result(saliency, float(confidence), pending.photo, pending.clicks, refiner)


def predict_one(
    predictor: Predictor, device: torch.device, image: ImageLike, hints: Hints | None = None, keep_photo: bool = False
) -> Result:
    """Take one image through all three steps."""
    pending = prepare(predictor, image, hints, keep_photo)
    scores, confidence = predict(predictor, device, [pending])
    return finish(predictor, pending, scores[0], confidence[0])
