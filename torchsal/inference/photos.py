"""Take any image to the predictor, and bring its result back. A batch shares only the step between."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image, ImageChops
from torch import Tensor

from torchsal.inference.hints import Hints, Points
from torchsal.inference.predictor import Prediction, Predictor, Prepared, take_rows
from torchsal.inference.results import Result, enlarge_bytes
from torchsal.io.images import ImageLike, Photo, read_photo
from torchsal.ops.resample import to_bytes
from torchsal.runtime.devices import fetch_later, send, working_on


@dataclass(frozen=True)
class Pending:
    """A photo that waits for the network."""

    prepared: Prepared
    alpha: Tensor | None
    photo: Photo | None
    clicks: Points = ()
    as_floats: bool = False
    """Whether it is for `finish_map`, and not for `finish`, which takes bytes."""

    @property
    def whole_bytes(self) -> int:
        """The size of what it holds at the photo's own resolution."""
        held = (self.alpha, self.photo and self.photo.pixels, self.photo and self.photo.own)
        return sum(tensor.nbytes for tensor in held if isinstance(tensor, Tensor))


class Predicted(NamedTuple):
    """What the device gives back for one photo."""

    details: Tensor
    """(1, h, w) on the host, from `Predictor.detail`."""
    confidence: float


def as_photo(predictor: Predictor, image: ImageLike | Photo, own_colours: bool = False, reduced: bool = False) -> Photo:
    """Decode an image, and a JPEG at reduced scale if that is allowed. An RGB tensor stays on its device."""
    if isinstance(image, Photo):
        return image
    if isinstance(image, Tensor) and image.ndim == 3 and len(image) == 3 and image.dtype != torch.uint16:
        return Photo(predictor.input_checks.as_bytes(image[None], wait=True)[0][0])
    return read_photo(image, own_colours, predictor.spare_scale if reduced else None)


def prepare(
    predictor: Predictor,
    image: ImageLike | Photo,
    hints: Hints | None = None,
    keep_photo: bool = False,
    as_floats: bool = False,
) -> Pending:
    """Decode an image, once, and prepare it."""
    photo = as_photo(predictor, image, keep_photo, reduced=not keep_photo and hints is None)
    prepared, clicks = predictor.prepare(photo.pixels[None], hints, photo.size), hints.positive_clicks if hints else ()
    return Pending(prepared, photo.alpha, photo if keep_photo else None, clicks, as_floats)


def predict(predictor: Predictor, device: torch.device, batch: Sequence[Pending]) -> Callable[[], list[Predicted]]:
    """Queue a batch on a device, and give a function that waits for it."""
    hints = [pending.prepared.hints for pending in batch]
    given = next((part for part in hints if part is not None), None)
    joined = None if given is None else torch.cat([torch.zeros_like(given) if part is None else part for part in hints])
    with working_on(device):
        working = send_rgb([pending.prepared.working for pending in batch], device)
        return bring_back(predictor, batch, predictor.run(working, joined))


def bring_back(predictor: Predictor, batch: Sequence[Pending], found: Prediction) -> Callable[[], list[Predicted]]:
    """Queue a batch's details and their way to the host. Photos whose details are made alike go together."""
    groups: dict[object, list[int]] = {}
    for row, pending in enumerate(batch):
        guide, size = pending.prepared.guide, pending.prepared.seen
        kind = predictor.sharpens_first(size) if guide is None else guide.shape
        groups.setdefault((kind, pending.as_floats), []).append(row)
    parts = []
    for rows in groups.values():
        first, guides = batch[rows[0]], list[Any](batch[row].prepared.guide for row in rows)
        guide = None if guides[0] is None else send_rgb(guides, found.maps.device)
        details = predictor.detail(take_rows(found.maps, rows), first.prepared.seen, guide)
        parts.append(details if first.as_floats else to_bytes(details))
    wait = fetch_later([found.confidence, *parts])

    def collect() -> list[Predicted]:
        confidences, *copies = wait()
        pairs = zip(groups.values(), copies, strict=True)
        by_row = {row: details for rows, copy in pairs for row, details in zip(rows, copy.unbind(), strict=True)}
        return [Predicted(by_row[row], confidence) for row, confidence in enumerate(confidences.tolist())]

    return collect


def send_rgb(images: Sequence[Tensor], device: torch.device) -> Tensor:
    """Leave it to the device to drop the padding, unless only some images have any."""
    is_mixed = len({image.shape[1] for image in images}) > 1
    return send([image[:, :3] for image in images] if is_mixed else images, device)[:, :3]


def finish(predictor: Predictor, pending: Pending, predicted: Predicted) -> Result:
    """Bring a photo's map to its own size, in 8 bits."""
    levels = enlarge_bytes(predictor, pending.prepared, predicted.details)
    if pending.alpha is not None:
        levels = ImageChops.multiply(levels, Image.fromarray(pending.alpha.numpy()))
    refiner = getattr(predictor.network, "refiner", None)
    return Result(levels, predicted.confidence, pending.photo, pending.clicks, refiner)


def finish_map(predictor: Predictor, pending: Pending, details: Tensor) -> Tensor:
    """Bring a photo's map to its own size, as (H, W) floats on the details' device."""
    saliency = predictor.enlarge(pending.prepared, details[None])[0, 0]
    return saliency if pending.alpha is None else saliency.mul_(pending.alpha.to(saliency.device)).div_(255)


def predict_one(
    predictor: Predictor, device: torch.device, image: ImageLike, hints: Hints | None = None, keep_photo: bool = False
) -> Result:
    """Take one image through all the steps."""
    pending = prepare(predictor, image, hints, keep_photo)
    return finish(predictor, pending, *predict(predictor, device, [pending])())


def predict_map(predictor: Predictor, device: torch.device, image: ImageLike, hints: Hints | None = None) -> Tensor:
    """Do as `predict_one` for the map alone, as floats: on a tensor's own device, and otherwise on the CPU."""
    pending = prepare(predictor, image, hints, as_floats=True)
    (predicted,) = predict(predictor, device, [pending])()
    return finish_map(predictor, pending, predicted.details.to(image.device if isinstance(image, Tensor) else "cpu"))
