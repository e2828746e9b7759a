"""What the pretrained networks share."""

from typing import Literal, Self

import torch
from torch import Tensor, nn

from torchsal.ops.constants import numbers
from torchsal.runtime.private import cpu_has_bfloat16

Precision = Literal["auto", "float32", "bfloat16"]

_IMAGENET_MEAN = 0.485, 0.456, 0.406
_IMAGENET_STD = 0.229, 0.224, 0.225


def network_dtype(precision: Precision, device: torch.device) -> torch.dtype:
    """Choose a network's dtype: for "auto", bfloat16 only where the hardware has instructions for it."""
    if precision != "auto":
        fast = precision == "bfloat16"
    elif device.type == "cuda":
        fast = torch.cuda.is_available() and torch.cuda.get_device_capability(device) >= (8, 0)
    else:
        fast = device.type == "cpu" and cpu_has_bfloat16()
    return torch.bfloat16 if fast else torch.float32


class Network(nn.Module):
    """A pretrained network that takes RGB in [0, 1], and knows a digest of its weights."""

    digest: str
    int8 = False
    """Whether some layers run in int8."""

    @property
    def dtype(self) -> torch.dtype:
        """The dtype that the layers run in."""
        return next(self.parameters()).dtype

    @property
    def device(self) -> torch.device:
        """Where the layers are."""
        return next(self.parameters()).device

    @property
    def precision(self) -> str:
        """The name of what the layers run in."""
        return str(self.dtype).removeprefix("torch.") + " and int8" * self.int8

    def train(self, mode: bool = True) -> Self:
        """Stay in evaluation mode, since it is frozen."""
        return super().train(False)

    def set_precision(self, precision: Precision, compiled: bool) -> None:
        """Take the precision that suits the present device."""
        self.to(network_dtype(precision, self.device))

    def may_use_int8(self, precision: Precision, compiled: bool) -> bool:
        """Say whether int8 is allowed. Its kernels are the CPU's, and the compiler does not take them."""
        return precision == "auto" and not compiled and self.device.type == "cpu"

    def standardise(self, images: Tensor) -> Tensor:
        """Apply ImageNet's mean and deviation, and take the layers' dtype and memory layout."""
        mean, deviation = numbers(images, (_IMAGENET_MEAN, _IMAGENET_STD), 2)
        return ((images - mean) / deviation).to(self.dtype, memory_format=torch.channels_last)
