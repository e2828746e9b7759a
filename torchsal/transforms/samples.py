"""Add a map to a sample."""

import functools
from collections.abc import Mapping
from multiprocessing.reduction import ForkingPickler
from typing import Any, Unpack

import numpy as np
import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors

from torchsal.errors import UsageError
from torchsal.inference.models import cached_predictor
from torchsal.inference.photos import predict_map
from torchsal.inference.predictor import Predictor
from torchsal.methods import Options
from torchsal.runtime.devices import ignoring_default_device
from torchsal.transforms.handover import Handover

_CPU = torch.device("cpu")


class SaliencyMap(tv_tensors.Mask):  # type: ignore[misc]
    """A mask that belongs to the whole image, not to one of its boxes."""

    def __getitem__(self, index: Any) -> Any:
        # SanitizeBoundingBoxes keeps, of every mask, the layers whose boxes remain.
        by_box = isinstance(index, Tensor) and index.dtype == torch.bool and index.ndim == 1 and self.shape[:-2] == (1,)
        return self.as_subclass(Tensor) if by_box else super().__getitem__(index)


class AddSaliency(nn.Module):
    """Add the map of a sample's image as a (1, H, W) float `SaliencyMap`, which follows later crops and flips.

    An image becomes (image, mask), a tuple gets the mask at its end, and a dict gets it as "saliency".
    It runs on the CPU, so it works in DataLoader workers.

    Args:
        method: As for `load`.
        options: As for `load`.

    Example:
        >>> image, label, mask = AddSaliency("mr")(torch.rand(3, 30, 40), 7)
        >>> type(mask).__name__, mask.shape
        ('SaliencyMap', torch.Size([1, 30, 40]))
    """

    def __init__(self, method: str | None = None, **options: Unpack[Options]) -> None:
        super().__init__()
        self.method, self.options = method, options
        # Mistakes show now, and forked workers inherit the model.
        _ = self.model

    @functools.cached_property
    def model(self) -> Predictor:
        """The model. It is no submodule, so it stays on the CPU."""
        return cached_predictor(self.method, _CPU, self.options)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "model"}

    @ignoring_default_device
    def forward(self, *inputs: Any) -> Any:
        """Return the sample with its mask."""
        sample = inputs[0] if len(inputs) == 1 else inputs
        image = image_of(sample)
        device = image.device if isinstance(image, Tensor) else _CPU
        if isinstance(image, Image.Image):
            # As an array, because later transforms see the pixels as stored, whatever the EXIF orientation.
            image = np.asarray(image if image.mode in ("RGB", "L", "I;16", "F") else image.convert("RGBA"))
        return with_map(sample, predict_map(self.model, _CPU, image).to(device))


def _for_worker(transform: AddSaliency) -> tuple[Any, ...]:
    """Hand the loaded model to a worker that is not forked, and that would otherwise load it again every epoch."""
    return object.__new__, (AddSaliency,), transform.__getstate__() | {"model": Handover(transform.model)}


ForkingPickler.register(AddSaliency, _for_worker)


def image_of(sample: Any) -> Any:
    """Find the image as v2 transforms do: the first that is marked as one, or else the first plain tensor."""
    parts = sample.values() if isinstance(sample, Mapping) else sample if isinstance(sample, tuple | list) else [sample]
    marked = [part for part in parts if isinstance(part, Image.Image | tv_tensors.Image)]
    if images := marked or [part for part in parts if type(part) is Tensor and part.ndim == 3]:
        return images[0]
    raise UsageError("expected a sample with a PIL image or a (C, H, W) tensor")


def with_map(sample: Any, saliency: Tensor) -> Any:
    """Add an (H, W) map to a sample."""
    mask = saliency[None].as_subclass(SaliencyMap)
    if isinstance(sample, Mapping):
        return {**sample, "saliency": mask}
    return (*sample, mask) if isinstance(sample, tuple | list) else (sample, mask)
