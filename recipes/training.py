"""The refiner's training loop."""

from random import Random

import torch
import torch.nn.functional as F

from recipes.crops import Crops
from torchsal.features.network import network_dtype
from torchsal.fitting.muon import Muon
from torchsal.runtime.progress import Reporter

WARM_UP = 0.02
L1_WEIGHT = 2.0
"""Cross-entropy alone hedges with a grey rim, where a cutout needs a decision."""


def train(refiner, sources, steps, rate):
    """Fit a refiner in place. Each source gives some `Crops` from a `random.Random`."""
    rng, dtype = Random(0), network_dtype("auto", torch.device("cpu"))
    inner = [weight for name, weight in refiner.named_parameters() if weight.ndim == 4 and not name.startswith("out")]
    others = [weight for weight in refiner.parameters() if not any(weight is matrix for matrix in inner)]
    optimisers = {Muon(inner, 0, 0.02): rate, torch.optim.AdamW(others, 0, weight_decay=0): rate / 6}
    refiner.requires_grad_()
    for step in Reporter().track(range(steps), "training", unit="steps"):
        crops = Crops(*map(torch.cat, zip(*(source(rng) for source in sources), strict=True)))
        with torch.autocast("cpu", torch.bfloat16, dtype == torch.bfloat16):
            logits = refiner(crops.images, crops.logits, crops.later_pass)
        errors = F.binary_cross_entropy_with_logits(logits, crops.alpha, reduction="none")
        loss = ((errors + L1_WEIGHT * (logits.sigmoid() - crops.alpha).abs()) * crops.weight).mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(refiner.parameters(), 1.0)
        for optimiser, highest in optimisers.items():
            optimiser.param_groups[0]["lr"] = highest * min((step + 1) / (WARM_UP * steps), 1 - step / steps)
            optimiser.step()
            optimiser.zero_grad()
    refiner.requires_grad_(False)
