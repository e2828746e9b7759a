"""Count a forward pass's kernel launches, arithmetic and bytes on fake CUDA tensors, and estimate what bounds a GPU."""

import argparse
import functools
from dataclasses import dataclass
from unittest import mock

import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import flop_registry

import torchsal
from benchmarks.datasets import print_row
from torchsal.ops import constants

# Dense TFLOP/s in bfloat16, float32 and float64, and TB/s, from NVIDIA's data sheets.
CARDS = {"H100 SXM": (989, 67, 67, 3.35), "RTX 4090": (165, 82.6, 1.29, 1.01)}
LAUNCH_S = 10e-6
"""Assumed, for Python and the driver together."""
DTYPES = torch.bfloat16, torch.float32, torch.float64
_NO_KERNEL = "empty", "_unsafe_view", "scalar_tensor", "prim.", "sym_"


@dataclass
class Kernel:
    name: str
    flops: int
    dtype: torch.dtype
    moved: int


class Counter(TorchDispatchMode):
    """Notes every operator that computes. One that runs several kernels inside, as a solver does, counts once."""

    def __init__(self):
        super().__init__()
        self.kernels = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        tensors = [leaf for leaf in tree_leaves((args, result)) if torch.is_tensor(leaf)]
        if tensors and not op.is_view and not any(word in str(op) for word in _NO_KERNEL):
            formula, name = flop_registry.get(op.overloadpacket), op.overloadpacket.__name__
            flops = formula(*args, **(kwargs or {}), out_val=result) if formula else 0
            if "cholesky" in name or "solve_triangular" in name:
                flops = args[0].numel() * (args[0].shape[-1] // 3 if "cholesky" in name else args[1].shape[-1])
            # An expanded or unfolded view is read once.
            moved = sum(min(t.numel() * t.element_size(), t.untyped_storage().nbytes()) for t in tensors)
            self.kernels.append(Kernel(name, flops, tensors[0].dtype, moved))
        return result


def on_fake_gpu(model):
    """Replace a model's weights by fake ones on CUDA. Call it in a FakeTensorMode."""
    network = model.held()
    state = {
        name: torch.empty(t.shape, dtype=t.dtype, device="cuda")
        for name, t in network.state_dict(keep_vars=True).items()
    }
    network.load_state_dict(state, assign=True)
    return model


def kernels_of(model, batch_size):
    """List the kernels of the second pass over bytes of the working size. The first also builds constants."""
    keeping = mock.patch.multiple(
        constants, _may_keep=lambda _: True, _kept=functools.cache(constants._kept.__wrapped__)
    )
    with FakeTensorMode(), fused_attention(), keeping:
        side = on_fake_gpu(model).settings.working_size
        images = torch.empty(batch_size, 3, side, side, dtype=torch.uint8, device="cuda")
        model(images)
        with Counter() as counter:
            model(images)
    return counter.kernels


def fused_attention():
    """With no GPU to ask, torch would spell attention out. A GPU runs it as one kernel."""

    def fused(query, key, value, **_):
        return torch.ops.aten._scaled_dot_product_flash_attention(query, key, value)[0]

    return mock.patch("torch.nn.functional.scaled_dot_product_attention", fused)


def seconds(kernels, card):
    """Give the time of the kernels that arithmetic bounds, and of those that memory does, at the card's peak rates."""
    *rates, bandwidth = (rate * 1e12 for rate in card)
    times = [(k.flops and k.flops / rates[DTYPES.index(k.dtype)], k.moved / bandwidth) for k in kernels]
    return sum(a for a, m in times if a > m), sum(m for a, m in times if m >= a)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--methods", nargs="+", default=["dinov2", "dinov2-fast", "dinov2-fine", "dino", "paper", "mr"])
    parser.add_argument("--vgg19", help="by default from the hub")
    arguments = parser.parse_args()
    cards = [f"{name}: most images/s (share bound by memory)" for name in CARDS]
    print_row("Method", "launches", "their ms", "GFLOP: bfloat16 / float32 / float64", "MB moved", *cards, header=True)
    for method in arguments.methods:
        weights = arguments.vgg19 if method in ("paper", "paper-high") else None
        kernels = kernels_of(torchsal.load(method, weights=weights, precision="bfloat16"), 64)
        flops = " / ".join(f"{sum(k.flops for k in kernels if k.dtype == dtype) / 64e9:.2f}" for dtype in DTYPES)
        bounds = [f"{64 / (a + m):,.0f} ({m / (a + m):.0%})" for a, m in (seconds(kernels, c) for c in CARDS.values())]
        launches = len(kernels), f"{len(kernels) * LAUNCH_S * 1000:.1f}"
        print_row(method, *launches, flops, f"{sum(k.moved for k in kernels) / 64e6:.0f}", *bounds)


if __name__ == "__main__":
    main()
