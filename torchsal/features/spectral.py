"""The spectral residual."""

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.precision import full_precision
from torchsal.ops.refine import blur
from torchsal.ops.resample import resize

SIZE = 64


@full_precision
def spectral_residual(images: Tensor) -> Tensor:
    """Find what stands out of each colour channel's smooth spectrum (Hou and Zhang, 2007).

    Args:
        images: (B, 3, H, W) RGB in [0, 1].

    Returns:
        (B, 1, 64, 64), non-negative, on no fixed scale.

    Example:
        >>> spectral_residual(torch.rand(1, 3, 100, 80)).shape
        torch.Size([1, 1, 64, 64])
    """
    spectrum = torch.view_as_real(torch.fft.fft2(resize(images, (SIZE, SIZE))))
    # Drawings have frequencies with no energy at all; the floor stops their rounding noise from being amplified.
    log_amplitude = (spectrum[..., 0].square() + spectrum[..., 1].square() + 1e-4).log() / 2
    local_mean = F.avg_pool2d(F.pad(log_amplitude, (1, 1, 1, 1), mode="circular"), 3, stride=1)
    # exp(log amplitude - mean) with the same phase is the spectrum divided by exp(mean).
    whitened = spectrum * (-local_mean).exp()[..., None]
    residual = torch.view_as_real(torch.fft.ifft2(torch.complex(whitened[..., 0], whitened[..., 1])))
    return blur((residual[..., 0].square() + residual[..., 1].square()).sum(1, keepdim=True), 2.5)
