"""Train the head, and any adapters, on views that are kept on disk."""

import io
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.features.adapters import AdaptedLinear
from torchsal.features.network import network_dtype
from torchsal.fitting.muon import Muon
from torchsal.fitting.simulation import simulate
from torchsal.fitting.tables import Rows, Table
from torchsal.fitting.views import Store
from torchsal.io.writing import write_file
from torchsal.methods.dinov2.prompts import prompt_cues
from torchsal.methods.learned import LearnedDetector
from torchsal.ops.hints import Prompts
from torchsal.ops.resample import crop, resize, resize_nearest

HINTED = {"whole": (0.12, 0.3), "small": (0.25, 0.5), "windows": (0.5, 0.7), "touching": (0.75, 0.2)}
"""For each kind of view, how often it gets hints, and how often those are a box."""
OTHERS_HINTED = 0.35, 0.2
DROPPED_CHANNELS = 0.1
_IOU_SLACK = 0.001
"""This share of a picture counts as found, so that an empty one has an IoU too."""
_WARM_UP = 0.05
"""The share of the steps over which the rate rises."""
_BETAS = 0.9, 0.98
_SAVE_EVERY_S = 60


class Sample(NamedTuple):
    """A row of a table."""

    table: Table
    row: int
    weight: float = 1.0
    """How often it is shown in an epoch, on average."""


@dataclass(frozen=True)
class Schedule:
    """How long and how fast to train."""

    epochs: float
    batch_size: int = 16
    matrix_rate: float = 0.012
    other_rate: float = 0.003
    adapter_rate: float = 0.001
    weight_decay: float = 0.1


def train(
    store: Store,
    adapters: dict[str, AdaptedLinear],
    samples: Sequence[Sample],
    labels: Table,
    schedule: Schedule,
    saved: Path,
) -> None:
    """Fit a store's network in place. Progress is saved now and then, and a later call with that file goes on."""
    device, batches, head = store.device, _batches(samples, schedule, store), store.network.head
    dtype = network_dtype("auto", device)
    # Muon suits the square-ish matrices within a network, not those at its narrow ends.
    inner = [weight for weight in head.parameters() if weight.ndim == 2 and min(weight.shape) >= 64]
    others = [weight for weight in head.parameters() if not any(weight is matrix for matrix in inner)]
    low_rank = [weight for adapter in adapters.values() for weight in adapter.parameters(recurse=False)]
    optimisers = {
        Muon(inner, 0, schedule.weight_decay): schedule.matrix_rate,
        torch.optim.AdamW(others, 0, _BETAS, weight_decay=schedule.weight_decay): schedule.other_rate,
    }
    if low_rank:
        optimisers[torch.optim.AdamW(low_rank, 0, _BETAS, weight_decay=0)] = schedule.adapter_rate
    trained = nn.ParameterList(inner + others + low_rank)
    start = 0
    if saved.exists():
        state = torch.load(saved, device, weights_only=True)
        start = state["step"]
        trained.load_state_dict(state["weights"])
        for optimiser, own in zip(optimisers, state["optimisers"], strict=True):
            optimiser.load_state_dict(own)

    def save(step: int) -> None:
        state = {"step": step, "weights": trained.state_dict(), "optimisers": [o.state_dict() for o in optimisers]}
        # Through memory, since torch would report a full disk as an obscure RuntimeError.
        torch.save(state, content := io.BytesIO())
        write_file(saved, content.getvalue(), lambda _: None)

    trained.requires_grad_()
    steps, last_saved = range(start, len(batches)), time.monotonic()
    loaded = store.workers.map(lambda step: _load(batches[step], labels, store, Random(step)), steps)
    for batch, step in zip(store.reporter.track(loaded, "training", len(steps), "steps"), steps, strict=True):
        batch = {name: values.to(device) for name, values in batch.items()}
        with torch.enable_grad():
            _loss(store.network, batch, dtype).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        pace = min((step + 1) / (_WARM_UP * len(batches)), 1 - step / len(batches))
        for optimiser, rate in optimisers.items():
            optimiser.param_groups[0]["lr"] = rate * pace
            optimiser.step()
            optimiser.zero_grad()
        if time.monotonic() - last_saved > _SAVE_EVERY_S or step + 1 == len(batches):
            save(step + 1)
            last_saved = time.monotonic()
    trained.requires_grad_(False)


def _loss(network: LearnedDetector, batch: Rows, dtype: torch.dtype) -> Tensor:
    head, hint_cues = network.head, None
    if "image" in batch:
        tokens, cues = network.describe(batch["image"] / 255)
        # The adapters learn through the tokens alone, so the ranking stays one of likeness.
        tokens, cues = (head.standardise(tokens) * batch["kept"]).to(dtype), cues.detach()
    else:
        # Standardising is affine, so it joins dequantising and dropout in one pass over the tokens.
        offset = head.standardise(batch["offset"])
        step = (head.standardise(batch["offset"] + batch["step"]) - offset) * batch["kept"]
        tokens = batch["features"].to(dtype).mul_(step.to(dtype)).add_((offset * batch["kept"]).to(dtype))
        cues = batch["cues"]
    if hinted := len(batch["hints"]):
        hint_cues = prompt_cues(tokens[:hinted], Prompts.of(batch["hints"]))
        hint_cues = F.pad(hint_cues, (0, 0, 0, 0, 0, len(tokens) - hinted))
    # Within an outer autocast, even a disabled one, the cache would keep the weights of the first step for good.
    with torch.autocast(tokens.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
        logits = head(tokens, cues.to(dtype), hint_cues)
    return segmentation_loss(logits, batch["label"].expand_as(logits), head.iou_weight)


def segmentation_loss(logits: Tensor, label: Tensor, iou_weight: float) -> Tensor:
    """Cross-entropy, and each picture's soft IoU, by which a small object counts as much as a large one."""
    probs = logits.sigmoid()
    overlap, slack = (probs * label).sum((1, 2, 3)), label[0].numel() * _IOU_SLACK
    iou = (overlap + slack) / ((probs + label).sum((1, 2, 3)) - overlap + slack)
    return F.binary_cross_entropy_with_logits(logits, label) + iou_weight * (1 - iou.mean())


def _batches(samples: Sequence[Sample], schedule: Schedule, store: Store) -> list[list[Sample]]:
    """Spread each sample's showings evenly over the run, in batches of one size of grid each."""
    rng, showings = Random(0), []
    for sample in samples:
        count = int(sample.weight * schedule.epochs + rng.random())
        showings += [((turn + rng.random()) / count, sample) for turn in range(count)]
    batches: list[list[Sample]] = []
    filling: dict[int, list[Sample]] = {}
    for _, sample in sorted(showings, key=lambda showing: showing[0]):
        grid = store.grid_side(sample.table)
        filling.setdefault(grid, []).append(sample)
        if len(filling[grid]) == schedule.batch_size:
            batches.append(filling.pop(grid))
    return batches + list(filling.values())


def _load(samples: list[Sample], labels: Table, store: Store, rng: Random) -> Rows:
    """Read a batch with its labels, and make up hints for some of it. Those samples come first."""
    head, hinted, plain = store.network.head, [], []
    for table, index, _ in samples:
        row = table.read([index])
        size = (head.cells * store.grid_side(table),) * 2
        if "label" in row:
            row["label"], ids = resize(row["label"] / 255, size), resize_nearest(row["ids"], size)[0]
        else:
            whole, ids = labels.read(row["photo"].tolist())["label"] / 255, None
            row["label"] = F.avg_pool2d(crop(whole, row["window"], (3 * size[0], 3 * size[1])), 3)
        if store.as_pixels and rng.random() < 0.5:
            row["image"], row["label"] = row["image"].flip(-1), row["label"].flip(-1)
            ids = None if ids is None else ids.flip(-1)
        share, box_share = HINTED.get(table.kind, OTHERS_HINTED)
        if head.takes_prompts and rng.random() < share:
            hints, label = simulate(row["label"][0], ids, rng, box_share)
            hinted.append(row | {"hints": hints[None], "label": label[None]})
        else:
            plain.append(row)
    inputs = ("image",) if store.as_pixels else ("features", "offset", "step", "cues")
    batch = {name: torch.cat([row[name] for row in hinted + plain]) for name in (*inputs, "label")}
    channels = len(samples), 1, head.inputs[0], store.network.backbone.architecture.width
    draws = torch.rand(channels, generator=torch.Generator().manual_seed(rng.getrandbits(63)))
    hints = torch.cat([row["hints"] for row in hinted]) if hinted else torch.empty(0)
    return batch | {"hints": hints, "kept": (draws > DROPPED_CHANNELS) / (1 - DROPPED_CHANNELS)}
