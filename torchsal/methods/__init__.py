"""The methods by name."""

import dataclasses
import difflib
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypedDict

from torchsal.errors import UsageError
from torchsal.features.network import Precision
from torchsal.features.vgg import Backbone
from torchsal.methods.base import Detector
from torchsal.methods.baselines import FrequencyTuned, SpectralResidual
from torchsal.methods.dino.method import Dino, DinoSettings, FastDinoSettings
from torchsal.methods.dinov2.network import DinoV2Settings, FastDinoV2Settings, FineDinoV2Settings, SaliencyNetwork
from torchsal.methods.manifold import MFMR, MR
from torchsal.methods.paper import FeatureSettings, Paper, PaperHigh, PaperSettings
from torchsal.methods.prior import PriorLike, given_prior
from torchsal.methods.settings import Settings
from torchsal.methods.superpixel_graph import GraphSettings

DEFAULT = "dinov2"
METHODS: dict[str, tuple[Callable[[Any], Detector], type[Settings]]] = {
    "dinov2": (SaliencyNetwork, DinoV2Settings),
    "dinov2-fast": (SaliencyNetwork, FastDinoV2Settings),
    "dinov2-fine": (SaliencyNetwork, FineDinoV2Settings),
    "dino": (Dino, DinoSettings),
    "dino-fast": (Dino, FastDinoSettings),
    "paper": (Paper, PaperSettings),
    "paper-low": (Paper, FeatureSettings),
    "paper-high": (PaperHigh, PaperSettings),
    "mr": (MR, GraphSettings),
    "mfmr": (MFMR, GraphSettings),
    "sr": (SpectralResidual, Settings),
    "ft": (FrequencyTuned, Settings),
}


class Options(TypedDict, total=False):
    """The options of `load`. docs/python.md says which method takes which."""

    weights: str | os.PathLike[str] | None
    prior: PriorLike | None
    backbone: Backbone
    working_size: int
    glance_size: int
    look_size: int
    n_superpixels: int
    superpixels: Literal["torch", "fast-slic"]
    alpha: float
    delta_squared: float
    pca: Literal["subspace", "lowrank", "none"]
    components: int
    mean: Sequence[float] | None
    std: Sequence[float] | None
    precision: Precision
    compile: bool


def resolve(method: str | None, options: Options) -> tuple[str, Settings]:
    """Name the method that is meant and check its options, without loading it."""
    if method is None:
        prior = given_prior(options.get("prior"))
        method = DEFAULT if prior is None else prior.family
    if method not in METHODS:
        guess = "".join(f" (did you mean {near}?)" for near in difflib.get_close_matches(str(method), METHODS, 1))
        raise UsageError(f"unknown method {method!r}{guess}: choose from {', '.join(METHODS)}")
    settings = METHODS[method][1]
    given: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    known = [field.name for field in dataclasses.fields(settings)]
    if unknown := [name for name in given if name not in known]:
        raise UsageError(f"{method} has no option {unknown[0]}: its options are {', '.join(known)}")
    return method, settings(**given)
