"""Train one head of the prior."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from torchsal.methods.dino.head import WIDTH, Head

_PATCHES_PER_STEP = 1024


def train(sets: list[tuple[Tensor, Tensor]], steps: int, generator: torch.Generator) -> Head:
    """Fit a head to sets of (N, 768) keys and (N, 1) shares of object, drawing from each by its size."""
    device, patches = sets[0][0].device, sum(len(keys) for keys, _ in sets)

    def draw() -> tuple[Tensor, Tensor]:
        parts = []
        for keys, shares in sets:
            count = math.ceil(_PATCHES_PER_STEP * len(keys) / patches)
            chosen = torch.randint(len(keys), (count,), generator=generator).to(device)
            parts.append(torch.cat([keys[chosen].float(), shares[chosen]], dim=1))
        drawn = torch.cat(parts)
        return drawn[:, :-1], drawn[:, -1:]

    head = Head(generator).to(device).requires_grad_()
    optimiser = torch.optim.AdamW(head.parameters(), weight_decay=0.3)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimiser, 3e-3, total_steps=steps)
    with torch.enable_grad():
        for _ in range(steps):
            keys, shares = draw()
            F.binary_cross_entropy_with_logits(head(keys), shares).backward()
            optimiser.step()
            optimiser.zero_grad()
            schedule.step()
    head.requires_grad_(False).mean_key.copy_(torch.cat([draw()[0] for _ in range(16)])[:, :WIDTH].mean(0))
    return head
