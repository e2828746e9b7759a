"""A fitted prior, and its file."""

import hashlib
import json
import math
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from torchsal.errors import FileError, UsageError, reason
from torchsal.features.vit import ViT
from torchsal.io.finding import exists
from torchsal.io.writing import only_over, write_file

FORMAT_VERSION = 3
_SHIPPED = "label-free", "supervised"
_DEFAULTS = {"dinov2": "supervised", "dino": "label-free"}
_PARTS = "refiner", "adapters", "clicks"
"""The fields that hold weights beside the head's. In the file, each name starts with its part's."""

# What the code of 0.2.0 held for every prior, and format 3 stores in each.
_GRAPHS_OF_FORMAT_2 = [
    {"name": "parts", "block": 6, "reach": 30.0, "temperature": 0.12},
    {"name": "things", "block": 12, "reach": 30.0, "temperature": 0.12},
    {"name": "colour", "block": None, "reach": 15.0, "temperature": 6.0},
]
_CALIBRATIONS_OF_FORMAT_2 = {
    "dino": {"global": (0.12, 1.05, 0.49, -0.76, -0.51)},
    "label-free": {"global": (-3.47, 1.11, -1.4, -1.32, -0.18, 0, 0), "crop": (-3.68, 1.53, -0.4, -1.42, -0.38, 0, 0)},
    "supervised": {"global": (-2.63, 1.06, -1.21, -1.25, -0.17, 0, 0), "crop": (-1.29, 1.77, 0.17, -0.86, -0.35, 0, 0)},
}


@dataclass(frozen=True, eq=False)
class Prior:
    """What objects look like to one family of methods: a head's weights, and all that shapes its network."""

    family: str
    """"dinov2" or "dino", which is also the method that it brings."""
    backbone: str
    """The hub model that it was fitted for."""
    weights: str | None
    """The digest of that backbone's weights. It is None only before a fit."""
    layout: dict[str, Any]
    """The backbone's blocks that it takes, its graphs, and the head's sizes."""
    tensors: dict[str, Tensor]
    """The head's."""
    settings: dict[str, Any]
    """How it was fitted, for the record."""
    calibration: dict[str, tuple[float, ...]]
    """The weights of its confidence, after the "global" pass and after a "crop" pass."""
    refiner: dict[str, Tensor]
    """The refiner's weights. The `dino` family has none."""
    adapters: dict[str, Tensor] = field(default_factory=dict)
    """Low-rank changes to the backbone's last blocks, if those were tuned."""
    clicks: dict[str, Tensor] = field(default_factory=dict)
    """The click decoder's weights. The `dino` family has none."""
    name: str = "the prior"

    @property
    def digest(self) -> str:
        """Name the head and the adapters by their weights."""
        return digest_of(self.tensors | self.adapters)

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a .safetensors file. It replaces an older prior, and any other file only if asked."""
        metadata = {
            "format": "torchsal-prior",
            "format_version": str(FORMAT_VERSION),
            "family": self.family,
            "backbone": self.backbone,
            "weights": str(self.weights),
        } | {key: json.dumps(getattr(self, key)) for key in ("layout", "settings", "calibration")}
        tensors = self.tensors | {f"{part}.{name}": t for part in _PARTS for name, t in getattr(self, part).items()}
        write_file(Path(path), safetensors.torch.save(tensors, metadata), only_over("prior", overwrite))

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Prior:
        """Read what `save` wrote, in this release or an earlier one."""
        try:
            # safetensors would call a file that it may not open missing.
            with open(path, "rb"), safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") != "torchsal-prior":
                    raise ValueError("it was not made by torchsal fit")
                tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
            fields: dict[str, Any] = {part: _take(tensors, f"{part}.") for part in _PARTS} | _migrated(metadata)
            calibration = {name: tuple(map(float, weights)) for name, weights in fields.pop("calibration").items()}
            sizes = {name: len(weights) for name, weights in calibration.items() if math.isfinite(sum(weights))}
            if sizes != ({"global": 5} if fields["family"] == "dino" else {"global": 7, "crop": 7}):
                raise ValueError("its calibration is damaged")
            return cls(**fields, tensors=tensors, calibration=calibration, name=os.fspath(path))
        except KeyError as error:
            raise FileError(f"cannot use {path} as a prior: it does not record its {error.args[0]}") from None
        except (OSError, ValueError, TypeError, AttributeError, SafetensorError) as error:
            raise FileError(f"cannot use {path} as a prior: {reason(error)}") from None

    def refusal(self, cause: str) -> FileError:
        """Give the error for a prior that cannot be used."""
        return FileError(f"cannot use {self.name} as a prior: {cause}")

    def check_backbone(self, backbone: ViT) -> None:
        """Refuse a prior that was fitted for any other backbone."""
        if self.backbone != (repository := backbone.architecture.hub.repository):
            raise self.refusal(f"it was fitted for {self.backbone}, not {repository}")
        if self.weights is not None and not backbone.has_weights(self.weights):
            raise self.refusal("it was fitted with other weights of the network: give those, or fit a prior with these")

    def check_shapes(self, tensors: dict[str, Tensor], shapes: dict[str, tuple[int, ...]]) -> None:
        """Refuse weights that are not finite, or not of these shapes."""
        if {name: tensor.shape for name, tensor in tensors.items() if tensor.isfinite().all()} != shapes:
            raise self.refusal("its weights are misshapen or damaged")

    def load_into(self, module: nn.Module, tensors: dict[str, Tensor]) -> None:
        """Fill one of the network's parts, and freeze it."""
        self.check_shapes(tensors, {name: tensor.shape for name, tensor in module.state_dict().items()})
        module.load_state_dict({name: t.to(torch.float32, copy=True) for name, t in tensors.items()}, assign=True)
        module.requires_grad_(False)


def digest_of(tensors: dict[str, Tensor]) -> str:
    """Name weights by their content."""
    values = torch.cat([tensor.flatten().float() for _, tensor in sorted(tensors.items())])
    return hashlib.sha256(values.numpy(force=True).data).hexdigest()[:16]


def _take(tensors: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): tensors.pop(name) for name in list(tensors) if name.startswith(prefix)}


def _migrated(metadata: dict[str, str]) -> dict[str, Any]:
    """Give a file's fields as the present format has them."""
    version, settings = metadata["format_version"], json.loads(metadata["settings"])
    if version not in map(str, range(1, FORMAT_VERSION + 1)):
        raise ValueError(f"its format version is {version}, and this torchsal reads up to {FORMAT_VERSION}")
    fields: dict[str, Any] = {"settings": settings, "backbone": metadata["backbone"]}
    if version == "1":
        fields |= {"family": "dino", "weights": settings["weights"], "layout": {"blocks": settings["blocks"]}}
    else:
        fields |= {
            "family": metadata["family"],
            "weights": metadata["weights"],
            "layout": json.loads(metadata["layout"]),
        }
    if version not in ("1", "2"):
        return fields | {"calibration": json.loads(metadata["calibration"])}
    if fields["family"] == "dino":
        return fields | {"calibration": _CALIBRATIONS_OF_FORMAT_2["dino"]}
    fields["layout"] |= {"graphs": _GRAPHS_OF_FORMAT_2, "alpha": 0.9, "centring": 0.5, "colour_weight": 0.0}
    # A prior that has seen no mask gets the parts that have seen none.
    like = _SHIPPED[settings.get("labels") == "masks"]
    shipped = find_prior(like, "dinov2")
    return fields | {
        "calibration": _CALIBRATIONS_OF_FORMAT_2[like],
        "refiner": shipped.refiner,
        "clicks": shipped.clicks,
    }


PriorLike = str | os.PathLike[str] | Prior


def given_prior(prior: PriorLike | None) -> Prior | None:
    """Read a user's own prior. A shipped one's name, which fits any family, gives None."""
    if prior is None or isinstance(prior, Prior):
        return prior
    if not isinstance(prior, str | os.PathLike):
        raise UsageError(f"prior must be {' or '.join(_SHIPPED)}, a file or a Prior, not {prior!r}")
    if prior in _SHIPPED:
        return None
    if not exists(prior):
        raise FileError(f"no such prior: {prior}. Give {', '.join(_SHIPPED)} or a file made by torchsal fit")
    return Prior.read(prior)


def find_prior(prior: PriorLike | None, family: str) -> Prior:
    """Give the prior that an option names, for a family of methods."""
    if (found := given_prior(prior)) is None:
        path = Path(__file__).parent / family / f"{prior or _DEFAULTS[family]}.safetensors"
        if not path.exists():
            raise UsageError(f"the {family} methods ship no {prior} prior: use --method dinov2, or fit one")
        return Prior.read(path)
    if found.family != family:
        raise UsageError(f"{found.name} is for the {found.family} methods, not {family}: name one of those, or none")
    return found
