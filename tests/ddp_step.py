"""Training steps with each method inside DistributedDataParallel. Run by torchrun."""

import copy
import sys

import torch
import torch.distributed as dist
from torch import nn

import torchsal
from torchsal.methods import METHODS


class Learner(nn.Module):
    def __init__(self, prior):
        super().__init__()
        self.head, self.prior = nn.Conv2d(3, 1, 1), prior

    def forward(self, images):
        return (self.head(images) - self.prior(images)).square().mean()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    for method in METHODS:
        prior = torchsal.load(method, weights=sys.argv[1] if method in ("paper", "paper-high") else None)
        model = nn.parallel.DistributedDataParallel(Learner(prior))
        # The processes' priors now differ, so any broadcast of them would show.
        for tensor in prior.held().state_dict().values():
            tensor.mul_(1 + dist.get_rank() / 8)
        before = copy.deepcopy(prior.held().state_dict())
        for _ in range(2):
            model(torch.rand(1, 3, 32, 32)).backward()
        torch.testing.assert_close(prior.held().state_dict(), before, rtol=0, atol=0)
        print("trained", method)
    dist.destroy_process_group()
