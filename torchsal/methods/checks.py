"""Check what a model is given, and bring it to one form."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.errors import UsageError, require
from torchsal.methods.settings import Settings
from torchsal.ops.resample import resize_nearest, to_bytes
from torchsal.runtime.private import assert_on_device

_FLOAT_ADVICE = "divide 0..255 values by 255, or give torchsal.load the mean= and std= that normalised them"


class RangeCheck:
    """Refuses values outside a range. Reading them stalls a GPU, so there only the first call does.

    Later calls, and compiled ones, assert on the device.
    """

    def __init__(self, low: float, high: float, expected: str, advice: str) -> None:
        self.low, self.high, self.expected, self.advice = low, high, expected, advice
        self.read_on_gpu = False

    def __call__(self, values: Tensor) -> None:
        """Check a batch."""
        if values.numel() == 0:
            return
        low, high = values.amin(), values.amax()
        if torch.compiler.is_compiling() or not self._may_read(values):
            assert_on_device((low >= self.low) & (high <= self.high), f"expected {self.expected}: {self.advice}")
            return
        low_end, high_end = float(low), float(high)
        require(
            self.low <= low_end <= high_end <= self.high,
            f"expected {self.expected}, got {low_end:.3g} to {high_end:.3g}: {self.advice}",
        )
        self.read_on_gpu |= not values.is_cpu

    def _may_read(self, values: Tensor) -> bool:
        if values.untyped_storage().device.type == "meta":
            return False
        return values.is_cpu or not (self.read_on_gpu or (values.is_cuda and torch.cuda.is_current_stream_capturing()))


def float_check() -> RangeCheck:
    """Make the check for images of floats, which leaves room for a resize's overshoot."""
    return RangeCheck(-0.5, 1.5, "floats in [0, 1]", _FLOAT_ADVICE)


def as_bytes(images: Tensor, settings: Settings, check: RangeCheck) -> Tensor:
    """Check a batch and bring it to uint8, so that every form of one picture gives one map."""
    if images.ndim != 4 or images.shape[1] != 3 or 0 in images.shape[2:]:
        raise UsageError(f"expected RGB images of shape (B, 3, H, W), got {tuple(images.shape)}")
    if images.dtype == torch.uint8:
        return images
    if not images.is_floating_point():
        raise UsageError(f"expected images of uint8, or of floats in [0, 1], got {images.dtype}")
    images = images.detach().float()
    if settings.mean is not None and settings.std is not None:
        channels = zip(images.unbind(1), settings.mean, settings.std, strict=True)
        images = torch.stack([channel * std + mean for channel, mean, std in channels], dim=1)
    check(images)
    return to_bytes(images)


def check_hints(hints: Tensor, batch_size: int) -> None:
    """Refuse hints that do not fit the batch."""
    if hints.ndim != 4 or hints.shape[:2] != (batch_size, 1):
        raise UsageError(f"expected hints of shape ({batch_size}, 1, h, w), got {tuple(hints.shape)}")


def fit_hints(hints: Tensor, working: Tensor) -> Tensor:
    """Turn (B, 1, h, w) signed hints into (B, 2, S, S): the object's, and the background's."""
    check_hints(hints, working.shape[0])
    hints = hints.detach().to(working.device, torch.float32)
    # Maxima, so that a single marked pixel survives any reduction.
    return F.adaptive_max_pool2d(torch.cat([hints, -hints], dim=1).clamp(0, 1), working.shape[2:])


def fit_superpixels(labels: Tensor, working: Tensor) -> Tensor:
    """Bring a user's (B, h, w) superpixels to the working size."""
    if labels.ndim != 3 or labels.shape[0] != working.shape[0] or labels.is_floating_point():
        raise UsageError(
            f"expected integer labels of shape ({working.shape[0]}, h, w), got {labels.dtype} {tuple(labels.shape)}"
        )
    return resize_nearest(labels[:, None].to(working.device).float(), (working.shape[2], working.shape[3]))[:, 0]
