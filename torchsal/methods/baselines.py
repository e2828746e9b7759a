"""The two cheapest of the paper's rivals."""

from torch import Tensor

from torchsal.features.colour import to_lab
from torchsal.features.spectral import spectral_residual
from torchsal.methods.base import Detector, Stages
from torchsal.ops.ranking import rescale
from torchsal.ops.refine import blur
from torchsal.ops.resample import resize


class SpectralResidual(Detector):
    """The spectral residual alone (Hou and Zhang, 2007)."""

    cpu_chunk = 8
    calibration = 0.7, 0.19, 1.04, -0.18, -0.23

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Rescale the residual."""
        residual = spectral_residual(images)
        return {"residual": residual, "map": _rescale_map(resize(residual, (images.shape[2], images.shape[3])))}


class FrequencyTuned(Detector):
    """Each pixel's distance from the mean Lab colour (Achanta et al., 2009)."""

    calibration = -6.3, 0.15, -1.84, -3.67, -1.61

    def stages(self, images: Tensor, hints: Tensor | None, labels: Tensor | None) -> Stages:
        """Blur away texture, and rescale the distance."""
        lab = blur(to_lab(images), 1.0)
        distance = (lab - lab.mean((2, 3), keepdim=True)).square().sum(1, keepdim=True).sqrt()
        return {"blurred Lab": lab, "map": _rescale_map(distance)}


def _rescale_map(maps: Tensor) -> Tensor:
    return rescale(maps.flatten(1)[..., None]).view_as(maps)
