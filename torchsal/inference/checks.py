"""Check what a model is given, and bring it to one form."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import UsageError
from torchsal.methods.settings import Settings
from torchsal.ops.constants import numbers
from torchsal.ops.resample import to_bytes
from torchsal.runtime.private import assert_on_cpu

_FLOAT_ADVICE = "divide 0..255 values by 255, or give torchsal.load the mean= and std= that normalised them"
_FLOAT_RANGE = -0.5, 1.5
"""It leaves room for a resize's overshoot."""
_NOISE_REACH = 8.0
"""Random erasing writes standard normal noise, which never lies this far from 0."""
_NOISE_BLOCK = 16
"""Over blocks of this side such noise averages out, and a wrong scale or offset does not."""


class RangeCheck:
    """Refuses values that are surely a mistake. Reading the verdict stalls a GPU, so there only the first call does.

    Later calls give it as a tensor, by which the maps become NaN. An assert on the device would end its whole context.
    """

    def __init__(self, expected: str, advice: str) -> None:
        self.expected, self.advice, self.has_read_gpu = expected, advice, False

    def __call__(self, values: Tensor, is_valid: Tensor, wait: bool = False) -> Tensor | None:
        """Raise unless `is_valid`, or else give it back if it cannot be read now. With `wait` it always is."""
        if torch.compiler.is_compiling() and values.is_cpu:
            assert_on_cpu(is_valid, f"expected {self.expected}: {self.advice}")
        elif torch.compiler.is_compiling() or not (wait or self._may_read(values)):
            return is_valid
        elif not is_valid:
            raise UsageError(f"expected {self.expected}, got {values.min():.3g} to {values.max():.3g}: {self.advice}")
        else:
            self.has_read_gpu |= not values.is_cpu
        return None

    def _may_read(self, values: Tensor) -> bool:
        if values.untyped_storage().device.type == "meta":
            return False
        return values.is_cpu or not (self.has_read_gpu or (values.is_cuda and torch.cuda.is_current_stream_capturing()))


class InputChecks:
    """One model's checks of floats and of superpixels."""

    def __init__(self, settings: Settings) -> None:
        self.settings, self.label_count = settings, getattr(settings, "label_count", 0)
        self.floats = RangeCheck("floats in [0, 1]", _FLOAT_ADVICE)
        self.labels = RangeCheck(f"labels from 0 to {self.label_count - 1}", "load with a larger n_superpixels")

    def as_bytes(self, images: Tensor, wait: bool = False) -> tuple[Tensor, Tensor | None]:
        """Bring a batch to uint8, so that every form of one picture gives one map. Also give any unread verdict."""
        if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
            raise UsageError(f"expected RGB images of shape (B, 3, H, W), got {tuple(images.shape)}")
        if images.dtype == torch.uint8:
            return images, None
        if not images.is_floating_point():
            raise UsageError(f"expected images of uint8, or of floats in [0, 1], got {images.dtype}")
        images, mean, std = images.detach().float(), self.settings.mean, self.settings.std
        if mean is not None and std is not None:
            images = torch.addcmul(numbers(images, tuple(mean), 2), images, numbers(images, tuple(std), 2))
        is_valid = (images.abs().amax((1, 2, 3)) < _NOISE_REACH).all()
        if mean is None:
            means = F.avg_pool2d(images, [min(side, _NOISE_BLOCK) for side in images.shape[2:]])
            is_valid &= (means.clamp(*_FLOAT_RANGE) == means).all()
        return to_bytes(images), self.floats(images, is_valid, wait)

    def check_labels(self, labels: Tensor, batch_size: int) -> Tensor | None:
        """Refuse superpixels that do not fit the batch or the model, or give the unread verdict."""
        if labels.ndim != 3 or labels.shape[0] != batch_size or labels.is_floating_point():
            raise UsageError(
                f"expected integer labels of shape ({batch_size}, h, w), got {labels.dtype} {tuple(labels.shape)}"
            )
        return self.labels(labels, ((labels >= 0) & (labels < self.label_count)).all())


def as_batches(images: Tensor | Sequence[Tensor]) -> list[Tensor]:
    """Give one batch as it is, or each image of a list as a batch of its own."""
    if isinstance(images, Tensor):
        return [images]
    if not isinstance(images, list | tuple) or not all(
        isinstance(image, Tensor) and image.ndim == 3 for image in images
    ):
        raise UsageError(
            "expected a (B, 3, H, W) tensor or a list of (3, H, W) tensors; torchsal.detect takes paths and arrays"
        )
    return [image[None] for image in images]


def check_hints(hints: Tensor, batch_size: int) -> None:
    """Refuse hints that do not fit the batch."""
    if hints.ndim != 4 or hints.shape[:2] != (batch_size, 1):
        raise UsageError(f"expected hints of shape ({batch_size}, 1, h, w), got {tuple(hints.shape)}")
