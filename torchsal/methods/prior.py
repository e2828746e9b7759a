"""A fitted prior, and its file."""

import hashlib
import json
import os
from dataclasses import dataclass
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

FORMAT_VERSION = 2
_SHIPPED = "label-free", "supervised"


@dataclass(frozen=True, eq=False)
class Prior:
    """What objects look like to one family of methods."""

    family: str
    """"dinov2" or "dino", which is also the method that it brings."""
    backbone: str
    """The hub model that it was fitted for."""
    weights: str
    """The digest of that network's weights."""
    layout: dict[str, Any]
    """Which of the network's layers it takes, and its own sizes."""
    tensors: dict[str, Tensor]
    settings: dict[str, Any]
    """How it was fitted, for the record."""
    name: str = "the prior"

    @property
    def digest(self) -> str:
        """Name the tensors by their content."""
        values = torch.cat([tensor.flatten().float() for _, tensor in sorted(self.tensors.items())])
        return hashlib.sha256(values.numpy(force=True).data).hexdigest()[:16]

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write a .safetensors file. It replaces an older prior, and any other file only if asked."""
        metadata = {
            "format": "torchsal-prior",
            "format_version": str(FORMAT_VERSION),
            "family": self.family,
            "backbone": self.backbone,
            "weights": self.weights,
            "layout": json.dumps(self.layout),
            "settings": json.dumps(self.settings),
        }
        write_file(Path(path), safetensors.torch.save(self.tensors, metadata), only_over("prior", overwrite))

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
            settings, version = json.loads(metadata["settings"]), metadata["format_version"]
            if version == "1":
                layout = json.dumps({"blocks": settings["blocks"]})
                metadata |= {"family": "dino", "weights": settings["weights"], "layout": layout}
            elif version != str(FORMAT_VERSION):
                raise ValueError(f"its format version is {version}, and this torchsal reads up to {FORMAT_VERSION}")
            family, backbone, weights = (metadata[key] for key in ("family", "backbone", "weights"))
            return cls(family, backbone, weights, json.loads(metadata["layout"]), tensors, settings, os.fspath(path))
        except KeyError as error:
            raise FileError(f"cannot use {path} as a prior: it does not record its {error.args[0]}") from None
        except (OSError, ValueError, TypeError, SafetensorError) as error:
            raise FileError(f"cannot use {path} as a prior: {reason(error)}") from None

    def fill(self, heads: nn.Module, network: ViT, layout: dict[str, Any]) -> None:
        """Load a method's heads, and refuse a prior that was fitted for anything but its network and layout."""
        shapes = {name: tensor.shape for name, tensor in self.tensors.items() if tensor.isfinite().all()}
        if self.backbone != (repository := network.architecture.hub.repository):
            cause = f"it was fitted for {self.backbone}, not {repository}"
        elif not network.has_weights(self.weights):
            cause = "it was fitted with other weights of the network: give those, or fit a prior with these"
        elif json.dumps(self.layout, sort_keys=True) != json.dumps(layout, sort_keys=True):
            cause = f"it was fitted with other blocks or sizes, {self.layout}, than this method's {layout}"
        elif shapes != {name: tensor.shape for name, tensor in heads.state_dict().items()}:
            cause = "its weights are misshapen or damaged"
        else:
            heads.load_state_dict(
                {name: t.to(torch.float32, copy=True) for name, t in self.tensors.items()}, assign=True
            )
            heads.requires_grad_(False).eval()
            return
        raise FileError(f"cannot use {self.name} as a prior: {cause}")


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
        path = Path(__file__).parent / family / f"{prior or _SHIPPED[0]}.safetensors"
        if not path.exists():
            raise UsageError(f"the {family} methods ship no {prior} prior: use --method dinov2, or fit one")
        return Prior.read(path)
    if found.family != family:
        raise UsageError(f"{found.name} is for the {found.family} methods, not {family}: name one of those, or none")
    return found
