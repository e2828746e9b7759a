"""Carry a map through the v2 transforms that refuse masks."""

import contextvars
from collections.abc import Callable
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn
from torchvision import tv_tensors
from torchvision.transforms import v2

from torchsal.errors import require
from torchsal.transforms.samples import SaliencyMap, image_of

_BY_POLICY = v2.AutoAugment, v2.RandAugment, v2.TrivialAugmentWide
_MOVES: contextvars.ContextVar[list[Callable[[Tensor], Tensor]]] = contextvars.ContextVar("moves")


class CarrySaliency(nn.Module):
    """Run a transform that refuses masks, and move the map as it moves the image.

    Args:
        transform: `RandAugment`, `TrivialAugmentWide` or `AutoAugment`, for samples with a map.
            Or `CutMix`, `MixUp` or a `RandomChoice` of them, for batches of (images, labels, maps).

    Example:
        >>> from torchsal.transforms import AddSaliency
        >>> image, mask = CarrySaliency(v2.RandAugment())(AddSaliency("mr")(torch.rand(3, 30, 40)))
        >>> mask.shape
        torch.Size([1, 30, 40])
    """

    def __init__(self, transform: Any) -> None:
        super().__init__()
        choices = transform.transforms if isinstance(transform, v2.RandomChoice) else [transform]
        self.mixes = all(isinstance(choice, v2.CutMix | v2.MixUp) for choice in choices)
        require(
            self.mixes or all(isinstance(choice, _BY_POLICY) for choice in choices),
            f"expected RandAugment, TrivialAugmentWide, AutoAugment, CutMix or MixUp, got {type(transform).__name__}",
        )
        self.transform = transform

    def forward(self, *inputs: Any) -> Any:
        """Return the sample or batch in the form that it came in."""
        sample = inputs[0] if len(inputs) == 1 else inputs
        if self.mixes:
            images, labels, maps = split_batch(sample)
            require(maps is not None and images.is_floating_point(), "expected float images, labels and maps")
            # As a fourth channel, the map is cut and blended exactly as the image is.
            mixed, labels = self.transform(torch.cat([images, maps.to(images.dtype)], dim=1), labels)
            return join_batch(sample, mixed[:, :-1], labels, mixed[:, -1:].to(maps.dtype))
        image, moves = image_of(sample), []  # type: ignore[var-annotated]
        token = _MOVES.set(moves)
        try:
            changed = self.transform(v2.functional.to_image(image).as_subclass(_Watched)).as_subclass(Tensor)
        finally:
            _MOVES.reset(token)

        def replaced(part: Any) -> Any:
            if part is image:
                return (
                    v2.functional.to_pil_image(changed)
                    if isinstance(image, Image.Image)
                    else changed.as_subclass(type(image))
                )
            for move in moves if isinstance(part, SaliencyMap) else ():
                part = move(part)
            return part

        return (
            {key: replaced(part) for key, part in sample.items()}
            if isinstance(sample, dict)
            else tuple(map(replaced, sample))
        )


def split_batch(batch: Any) -> tuple[Tensor, Tensor, Any]:
    """Take apart (images, labels), (images, labels, maps) or ((images, maps), labels). Absent maps are None."""
    require(isinstance(batch, tuple | list) and len(batch) in (2, 3), "expected images and labels, with maps or not")
    if isinstance(batch[0], tuple | list):
        batch = batch[0][0], batch[1], batch[0][1]
    images, labels, *maps = (part.as_subclass(Tensor) for part in batch)
    return images, labels, maps[0] if maps else None


def join_batch(like: Any, images: Tensor, labels: Tensor, maps: Tensor) -> Any:
    """Put a batch together in the form that `split_batch` took apart."""
    return ((images, maps), labels) if isinstance(like[0], tuple | list) else (images, labels, maps)[: len(like)]


class _Watched(tv_tensors.Image):  # type: ignore[misc]
    """An image that notes how it is moved."""


def _watch(functional: Any) -> None:
    def kernel(image: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
        _MOVES.get().append(lambda mask: functional(mask, *arguments, **keywords | {"fill": 0}))
        return functional(image.as_subclass(Tensor), *arguments, **keywords).as_subclass(_Watched)

    v2.functional.register_kernel(functional, _Watched)(kernel)


_watch(v2.functional.affine)
_watch(v2.functional.rotate)
