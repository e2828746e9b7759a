"""The training loop of the small convolutional networks."""

import torch

from torchsal.fitting.muon import Muon
from torchsal.runtime.progress import Reporter

WARM_UP = 0.02


def optimise(network, losses, steps, rate):
    """Fit a network in place, by one of an iterator's losses a step."""
    inner = [weight for name, weight in network.named_parameters() if weight.ndim == 4 and not name.startswith("out")]
    others = [weight for weight in network.parameters() if not any(weight is matrix for matrix in inner)]
    optimisers = {Muon(inner, 0, 0.02): rate, torch.optim.AdamW(others, 0, weight_decay=0): rate / 6}
    network.requires_grad_()
    for step in Reporter().track(range(steps), "training", unit="steps"):
        next(losses).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1.0)
        for optimiser, highest in optimisers.items():
            optimiser.param_groups[0]["lr"] = highest * min((step + 1) / (WARM_UP * steps), 1 - step / steps)
            optimiser.step()
            optimiser.zero_grad()
    network.requires_grad_(False)
