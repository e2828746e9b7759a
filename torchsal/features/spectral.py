"""The spectral residual."""

import torch
from torch import Tensor

from torchsal.ops.constants import constant
from torchsal.ops.precision import full_precision
from torchsal.ops.refine import blur
from torchsal.ops.resample import resize

SIZE = 64
_SIGMA = 2.5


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
    squares = spectrum.square()
    log_power = (squares[..., 0] + squares[..., 1] + 1e-4).log()
    mean, smoothing = constant(log_power, _filters, log_power.dtype)
    # exp(log amplitude - its local mean) with the same phase is the spectrum divided by exp(that mean).
    whitened = spectrum * (mean @ log_power @ mean / -2).exp()[..., None]
    squares = torch.view_as_real(torch.fft.ifft2(torch.complex(whitened[..., 0], whitened[..., 1]))).square()
    return smoothing @ (squares[..., 0] + squares[..., 1]).sum(1, keepdim=True) @ smoothing.T


def _filters(dtype: torch.dtype, device: torch.device) -> Tensor:
    """Give the circular mean of three and the blur as matrices, which at this size are the fastest way."""
    identity = torch.eye(SIZE, dtype=dtype, device=device)
    mean = (identity.roll(-1, 0) + identity + identity.roll(1, 0)) / 3
    return torch.stack([mean, blur(identity[None, None], _SIGMA, dims=(-2,))[0, 0]])
