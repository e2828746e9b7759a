"""Load a method: as a predictor, which the functions keep for their next call, or as a frozen module."""

import functools
import os
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self, Unpack

import torch
from torch import Tensor, nn

from torchsal.inference.predictor import Predictor
from torchsal.io.finding import signature
from torchsal.methods import METHODS, Options, resolve
from torchsal.methods.base import Detector, Stages
from torchsal.runtime.devices import ignoring_default_device

_NAMES_IN_0_1 = {"network": "backbone", "prior": "head", "bank": "bank"}


class Model(nn.Module):
    """A predictor that a parent cannot reach: no checkpoint, optimiser, EMA or init loop sees its weights.

    It has the predictor's attributes and methods too, such as `predict`.
    """

    predictor: Predictor

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        vars(self).update(predictor=predictor, training=False)

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and name != "predictor" and hasattr(self.predictor, name):
            return getattr(self.predictor, name)
        return super().__getattr__(name)

    def forward(
        self,
        images: Tensor | Sequence[Tensor],
        size: int | Sequence[int] | None = None,
        hints: Tensor | None = None,
        labels: Tensor | None = None,
    ) -> Any:
        """Find the salient object in each image.

        Args:
            images: (B, 3, H, W) RGB, uint8 or floats in [0, 1]; or a list of (3, H, W) images of any sizes.
            size: The height and width of the maps. By default, the images' own.
            hints: (B, 1, h, w) over the whole frame: 1 on the wanted object, -1 off it, 0 elsewhere.
            labels: (B, h, w) superpixels of your own, over the whole frame.

        Returns:
            (B, 1, H, W) float32 in [0, 1]; for a list, a list of (1, H, W).
        """
        return self.predictor.predict(images, size, hints, labels).maps

    def held(self) -> Detector:
        """Give the network, which is an ordinary module."""
        return self.predictor.network

    def trace(self, working: Tensor) -> Stages:
        """Name each step of a pass over what `shrink` gave."""
        output = self.predictor.forward_intermediates(working)
        return output.intermediates | {"map": output.scores, "confidence": output.confidence}

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, whatever a parent asks."""
        return self

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a parent to its device, but not into its `.half()`, memory format or `to_empty`."""
        weight = next(self.predictor.parameters(), torch.empty(0, device="cpu"))
        self.predictor.move(fn(weight.new_empty(0)).device)
        return self

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, _: Any, strict: bool, missing: Any, unexpected: list[str], *__: Any
    ) -> None:
        """Take the weights from a checkpoint of torchsal 0.1, which holds them."""
        stored = {}
        for key in (key for key in state if key.startswith(prefix)):
            part, dot, rest = key.removeprefix(prefix).partition(".")
            if part in _NAMES_IN_0_1:
                stored[_NAMES_IN_0_1[part] + dot + rest] = state[key]
            else:
                unexpected.append(key)
        if {k: v.shape for k, v in stored.items()} == {k: v.shape for k, v in self.held().state_dict().items()}:
            self.held().load_state_dict(stored)
        elif stored:
            warnings.warn(
                f"the checkpoint's {prefix}* is another torchsal method than this model's, so it is not used: "
                'name the method that it was saved with, such as torchsal.load("dino")',
                stacklevel=2,
            )


def load(method: str | None = None, **options: Unpack[Options]) -> Model:
    """Build a method as a frozen module on the CPU. An option that is None keeps its default.

    With no method named, it is `dinov2`, or the one that a prior's file was fitted for.

    Example:
        >>> load("mr", alpha=0.95)(torch.rand(2, 3, 30, 40)).shape
        torch.Size([2, 1, 30, 40])
    """
    return Model(load_predictor(method, torch.device("cpu"), options))


@ignoring_default_device
def load_predictor(method: str | None, device: torch.device, options: Options) -> Predictor:
    """Build a method's predictor on a device."""
    method, settings = resolve(method, options)
    with torch.inference_mode(False):
        return Predictor(method, METHODS[method][0](settings)).eval().move(device)


def cached_predictor(method: str | None, device: torch.device, options: Options) -> Predictor:
    """Do as `load_predictor`, or reuse a recent one if its options and the files they name have not changed."""
    hashable = tuple((name, _hashable(value)) for name, value in sorted(options.items()) if value is not None)
    files = (options.get("weights"), options.get("prior"))
    signatures = tuple(signature(f) for f in files if isinstance(f, str | os.PathLike) and os.path.exists(f))
    return _load(method, device, hashable, signatures)


@functools.lru_cache(maxsize=4)
def _load(method: str | None, device: torch.device, options: Any, signatures: object) -> Predictor:
    return load_predictor(method, device, Options(options))  # type: ignore[misc]


def _hashable(value: Any) -> Any:
    value = value.tolist() if hasattr(value, "tolist") else value
    return tuple(map(_hashable, value)) if isinstance(value, list | tuple) else value
