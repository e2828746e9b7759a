"""Fetch, read and check network weights."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import safe_open
from torch import Tensor, nn

from torchsal.errors import FileError, reason

_HUB_FILE = "model.safetensors"
_HUB_TIMEOUT_S = 8


class HubModel(NamedTuple):
    """A model on the Hugging Face hub, and the commit to take."""

    repository: str
    revision: str


def fetch(model: HubModel) -> Path:
    """Give the path of a hub model's weights, downloading them only if they are not in the cache."""
    import huggingface_hub as hub

    repository, revision = model
    cached = hub.try_to_load_from_cache(repository, _HUB_FILE, revision=revision)
    if isinstance(cached, str):
        return Path(cached)
    try:
        # The download retries for minutes when the hub is out of reach; this request does not.
        hub.get_hf_file_metadata(hub.hf_hub_url(repository, _HUB_FILE, revision=revision), timeout=_HUB_TIMEOUT_S)
        return Path(hub.hf_hub_download(repository, _HUB_FILE, revision=revision))
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise FileError(
            f"cannot download {repository} ({reason(error)[:80]}): run once with access to huggingface.co, "
            "or give a local file with --weights (weights= in Python)"
        ) from None


def load_weights(network: nn.Module, path: str | os.PathLike[str], name: str) -> str:
    """Fill every parameter of a network from a checkpoint, which may hold more. Returns a digest of what was taken."""
    expected = network.state_dict()
    found = _read(Path(path), expected)
    digest = hashlib.sha256()
    for key, wanted in expected.items():
        if key not in found:
            raise FileError(f"{path} does not hold {name} weights: {key} is missing")
        if found[key].shape != wanted.shape or not found[key].is_floating_point():
            raise FileError(
                f"{path} does not hold {name} weights: {key} is {found[key].dtype} {tuple(found[key].shape)}, "
                f"not floats {tuple(wanted.shape)}"
            )
        found[key] = found[key].detach().to(torch.float32, memory_format=torch.contiguous_format, copy=True)
        if not found[key].sum().isfinite():
            raise FileError(f"{path} is damaged: {key} holds NaN or infinity")
        digest.update(found[key].contiguous().numpy().data)
    network.load_state_dict(found, assign=True)
    return digest.hexdigest()[:16]


def _read(path: Path, keys: Iterable[str]) -> dict[str, Tensor]:
    if not path.is_file():
        raise FileError(f"no such weights file: {path}")
    try:
        if path.suffix.lower() == ".safetensors":
            with safe_open(path, "pt") as file:
                return {key: file.get_tensor(key) for key in set(keys) & set(file.keys())}
        state = torch.load(path, map_location="cpu", weights_only=True)
        return {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
    except Exception as error:  # a damaged pickle can raise almost anything
        cause = reason(error) if isinstance(error, OSError) else "it is not a state dict in .pth or .safetensors form"
        raise FileError(f"cannot read weights from {path}: {cause}") from None
