"""Log-Gabor responses and local binary patterns."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.ops.constants import constant, numbers
from torchsal.ops.precision import full_precision

SCALES = 3
ORIENTATIONS = 12
_BITS = (128, 64, 32), (1, 0, 16), (2, 4, 8)


@full_precision
def log_gabor(lightness: Tensor, stride: int = 1, bank: Tensor | None = None) -> Tensor:
    """Filter with Kovesi's log-Gabor bank: wavelengths of 3, 6 and 12 pixels at 12 orientations.

    Args:
        lightness: (B, 1, H, W) float32 or float64.
        stride: Give the exact response at the centre of each stride x stride block only. It must divide H and W.
        bank: What `log_gabor_bank` gave for this size, to spare building it again.

    Returns:
        (B, 36, H / stride, W / stride) magnitudes, by scale and then orientation.

    Example:
        >>> log_gabor(torch.rand(1, 1, 32, 32), stride=2).shape
        torch.Size([1, 36, 16, 16])
    """
    batch, _, height, width = lightness.shape
    if bank is None:
        bank = log_gabor_bank(height, width, lightness.device, lightness.dtype)
    radial, angular = bank.split([SCALES, ORIENTATIONS])

    real, imaginary = torch.view_as_real(torch.fft.fft2(lightness))[:, None].unbind(-1)
    from_real, from_imaginary = constant(lightness, _centring, height, width, stride, lightness.dtype)
    spectrum = (real * from_real).addcmul_(imaginary, from_imaginary) * radial

    # Subsampling a signal folds its spectrum, so the inverse transforms shrink with the stride.
    def blocks(planes: Tensor) -> list[Tensor]:
        return [block for rows in planes.chunk(stride, -2) for block in rows.chunk(stride, -1)]

    (band, wedge), *others = zip(blocks(spectrum[:, :, :, None]), blocks(angular), strict=True)
    folded = band * wedge
    for band, wedge in others:
        folded.addcmul_(band, wedge)
    responses = torch.view_as_real(torch.fft.ifft2(torch.complex(folded[:, 0], folded[:, 1]))).square_()
    magnitudes = (responses[..., 0] + responses[..., 1]).sqrt_()
    return magnitudes.reshape(batch, SCALES * ORIENTATIONS, height // stride, width // stride)


def log_gabor_bank(
    height: int, width: int, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Tensor:
    """Build (15, H, W) frequency responses, 3 radial and then 12 angular. Each filter is the product of a pair."""
    v, u = _frequencies(height, width, device, dtype)
    return torch.cat([_radial_filters(u, v), _angular_filters(u, v)])


def _centring(height: int, width: int, stride: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Give the (2, 2, 1, H, W) turn of phase that moves the samples to the centres of their blocks."""
    v, u = _frequencies(height, width, device, dtype)
    shift = (u + v) * (math.pi * (stride - 1))
    cos, sin = shift.cos() / stride**2, shift.sin() / stride**2
    return torch.stack([cos, sin, -sin, cos]).view(2, 2, 1, height, width)


def _frequencies(height: int, width: int, device: torch.device | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    v, u = (torch.fft.fftfreq(side, dtype=dtype, device=device) for side in (height, width))
    return v[:, None], u


def _radial_filters(u: Tensor, v: Tensor) -> Tensor:
    log_radius = (u.square() + v.square()).log() / 2
    log_centres = -math.log(3) - math.log(2) * torch.arange(SCALES, dtype=u.dtype, device=u.device)[:, None, None]
    low_pass = torch.sigmoid(-30 * (log_radius - math.log(0.45)))
    # The floor is zero for all purposes, and keeps slow subnormal numbers out of the transforms.
    return ((log_radius - log_centres).square() / (-2 * math.log(0.65) ** 2)).clamp(min=-40).exp() * low_pass


def _angular_filters(u: Tensor, v: Tensor) -> Tensor:
    # Each wedge spans ±30°. With the angle wrapped at -90°, none of them crosses the seam.
    angle = torch.atan2(-u, -v) + math.pi / 2
    centres = torch.arange(ORIENTATIONS, dtype=u.dtype, device=u.device)[:, None, None] * (math.pi / ORIENTATIONS)
    return (3 * angle - 3 * centres).clamp_(-math.pi / 2, math.pi / 2).cos_().square_()


@full_precision
def lbp(lightness: Tensor) -> Tensor:
    """Give each pixel its 3 x 3 local binary pattern: neighbour ≥ centre, clockwise from the top left (128).

    Args:
        lightness: (B, 1, H, W), in 0..100.

    Returns:
        (B, 1, H, W) codes in 0..255.

    Example:
        >>> lbp(torch.zeros(1, 1, 1, 1))
        tensor([[[[255.]]]])
    """
    height, width = lightness.shape[-2:]
    # Equal colours can differ in their last bits after the conversion to Lab.
    padded = F.pad(lightness + 1e-4, (1, 1, 1, 1), mode="replicate")
    shifts = padded.unfold(2, height, 1).unfold(3, width, 1).contiguous()
    return shifts.ge_(lightness[:, :, None, None]).mul_(numbers(lightness, _BITS, 2)).sum((2, 3))
