"""Refine a mask or map that a user brings, with no detection."""

import functools
import os
from typing import Any, cast

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.inference.hints import Points
from torchsal.inference.photos import Pending, bring_back, finish
from torchsal.inference.predictor import Prediction, Predictor
from torchsal.inference.results import Result
from torchsal.io.decoding import Encoded
from torchsal.io.images import Photo, as_file
from torchsal.io.masks import mask_in, read_mask
from torchsal.io.pairing import is_sideways
from torchsal.io.truth import object_of
from torchsal.methods.dinov2.refining import MaskRefiner
from torchsal.methods.prior import PriorLike, find_prior
from torchsal.ops.precision import full_precision


def mask_predictor(prior: PriorLike | None, device: torch.device) -> Predictor:
    """Load a prior's refiner alone. A shipped one is kept for the next call."""
    return _shipped(cast(str, prior), device) if prior in (None, "supervised", "label-free") else _load(prior, device)


def as_mask(mask: Any) -> Tensor:
    """Bring a file, a PIL image, or an array or tensor of one channel to (H, W) bool, or to floats in [0, 1]."""
    if isinstance(mask := as_file(mask), str | os.PathLike | Encoded):
        return torch.from_numpy(read_mask(mask))
    if isinstance(mask, Image.Image):
        return torch.from_numpy(mask_in(mask))
    require(
        isinstance(mask, Tensor | np.ndarray),
        f"expected a mask's path, image, array or tensor, got {type(mask).__name__}",
    )
    values = (
        (mask.float() if mask.is_floating_point() else mask).numpy(force=True) if isinstance(mask, Tensor) else mask
    )
    if values.ndim > 2 and values.shape[-1] == 1:
        values = values[..., 0]
    if values.ndim < 2 or values.size != values.shape[-2] * values.shape[-1] or values.size == 0:
        raise UsageError(f"expected a mask of shape (H, W), got {tuple(mask.shape)}")
    values = values.reshape(values.shape[-2:])
    if values.dtype.kind != "f":
        return torch.from_numpy(object_of(values))
    require(bool(values.min() >= 0 and values.max() <= 1), "expected a mask's floats in [0, 1]")
    return torch.from_numpy(values.astype(np.float32))


@full_precision
def refine_mask(predictor: Predictor, photo: Photo, mask: Tensor, clicks: Points = ()) -> Result:
    """Move the outline of an (h, w) mask over the whole frame on to the photo's own. Its confidence is 1."""
    require(
        not is_sideways(mask.shape, photo.pixels.shape[1:]),
        "the mask is turned sideways against the photo as displayed",
    )
    network, prepared = cast(MaskRefiner, predictor.network), predictor.prepare(photo.pixels[None])
    device = network.refiner.out.weight.device
    scores = network.refine_mask(
        prepared.working.to(device)[:, :3].contiguous() / 255, mask[None, None].to(device).float()
    )
    pending, confidence = Pending(prepared, photo.alpha, photo, clicks), (scores.amax((1, 2, 3)) > 0.5).float()
    return finish(predictor, pending, *bring_back(predictor, [pending], Prediction(scores, confidence))())


def _load(prior: PriorLike | None, device: torch.device) -> Predictor:
    with torch.inference_mode(False):
        return Predictor("the refiner", MaskRefiner(find_prior(prior, "dinov2"))).eval().move(device)


_shipped = functools.lru_cache(maxsize=4)(_load)
