"""The private torch calls: CPU kernels that each save over a tenth of a method's time, and an assert.

Each kernel is tried once, and has a slower public stand-in.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.runtime.devices import without_weights

# Kept apart from the modules, because packed tensors neither pickle nor copy.
_PACKED: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
# VGG's padding, stride, dilation and groups.
_GEOMETRY = [1, 1], [1, 1], [1, 1], 1


def cpu_has_bfloat16() -> bool:
    """Say whether the CPU has instructions for bfloat16."""
    # ATEN_CPU_CAPABILITY may forbid instructions that the CPU has.
    return bool(torch.cpu.get_capabilities().get("avx512_bf16")) and _has_avx512()


def cpu_has_int8_convolution() -> bool:
    """Say whether the CPU has VNNI. Without it, the sums of weights that use all eight bits can saturate."""
    return (
        bool(torch.cpu.get_capabilities().get("avx512_vnni"))
        and _has_avx512()
        and _kernel_works(_int8_convolution, torch.float32)
    )


def cpu_has_int8_linear() -> bool:
    """Say whether `PackedLinear` can run in int8."""
    return _kernel_works(_int8_linear, torch.float32)


def assert_on_cpu(condition: Tensor, message: str) -> None:
    """Raise from within a compiled graph if a condition is false."""
    torch._assert_async(condition, message)


class PackedLinear(nn.Linear):
    """A frozen linear layer whose weights are laid out once for the CPU's matrix units, not on every call."""

    int8 = False

    def __init__(self, inputs: int, outputs: int, gelu: bool = False, **form: Any) -> None:
        super().__init__(inputs, outputs, **form)
        self.gelu = gelu

    def forward(self, input: Tensor) -> Tensor:
        """Apply the layer, and a GELU if it was asked for."""
        if self.int8 and _can_pack(self, input, _int8_linear):
            return _int8_linear(self, input)
        # With only AVX2, the plain product is the faster one in float32.
        if _can_pack(self, input, _linear) and (input.dtype != torch.float32 or _has_avx512()):
            return _linear(self, input)
        output = F.linear(input, self.weight, self.bias)
        return F.gelu(output) if self.gelu else output


def conv_relu(layer: nn.Conv2d, inputs: Tensor, int8: bool = False) -> Tensor:
    """Apply one of VGG's convolutions and its ReLU. With `int8`, each image's inputs (≥ 0) get their own scale."""
    if int8 and _can_pack(layer, inputs, _int8_convolution):
        return _int8_convolution(layer, inputs)
    return layer(inputs).relu_()


def _has_avx512() -> bool:
    return torch.backends.cpu.get_cpu_capability() == "AVX512"


def _can_pack(layer: Any, inputs: Tensor, kernel: Callable[[Any, Tensor], Tensor]) -> bool:
    """Packed layers have no gradient. The compiler lays weights out by itself."""
    if torch.compiler.is_compiling() or not layer.weight.is_cpu:
        return False
    if torch.is_grad_enabled() and (inputs.requires_grad or layer.weight.requires_grad):
        return False
    return not layer.weight.is_inference() and _kernel_works(kernel, layer.weight.dtype)


@functools.cache
def _kernel_works(kernel: Callable[[Any, Tensor], Tensor], dtype: torch.dtype) -> bool:
    if not torch.backends.cpu.get_cpu_capability().startswith("AVX"):
        return False
    with torch.inference_mode(False), torch.no_grad():
        is_linear = kernel in (_linear, _int8_linear)
        with without_weights():
            layer = PackedLinear(8, 8, dtype=dtype) if is_linear else nn.Conv2d(8, 8, 3, dtype=dtype)
        ones = {name: torch.ones(p.shape, dtype=dtype, device="cpu") for name, p in layer.named_parameters()}
        layer.load_state_dict(ones, assign=True)
        try:
            kernel(layer, torch.ones(1, 8, 8, 8, dtype=dtype, device="cpu"))
        except AttributeError, RuntimeError, TypeError:
            return False
        return True


def _packed(layer: Any, pack: Callable[[Any], Any]) -> Any:
    state = pack, layer.weight._version, layer.weight.data_ptr(), layer.bias._version
    if layer not in _PACKED or _PACKED[layer][0] != state:
        _PACKED[layer] = state, pack(layer)
    return _PACKED[layer][1]


def _linear(layer: PackedLinear, inputs: Tensor) -> Tensor:
    activation = "gelu" if layer.gelu else "none"
    return torch.ops.mkldnn._linear_pointwise(inputs, _packed(layer, _pack_linear), layer.bias, activation, [], "none")


def _int8_linear(layer: PackedLinear, inputs: Tensor) -> Tensor:
    """Each token has its own scale, so that neither an outlier nor the rest of the batch coarsens it."""
    steps = torch.maximum(inputs.amax(-1, keepdim=True), -inputs.amin(-1, keepdim=True)).float().clamp_(min=1e-6) / 127
    levels = torch.addcdiv(torch.full_like(steps, 128.5), inputs, steps).to(torch.int16).to(torch.uint8)
    weights = _packed(layer, _pack_int8_linear)
    sums = torch.ops.onednn.qlinear_pointwise(levels, 1.0, 128, *weights, None, 1.0, 0, inputs.dtype, "none", [], "")
    output = torch.addcmul(layer.bias, sums, steps.to(inputs.dtype), out=sums)
    return F.gelu(output) if layer.gelu else output


def _int8_convolution(layer: nn.Conv2d, inputs: Tensor) -> Tensor:
    if len(inputs) > 1:
        return torch.cat([_int8_convolution(layer, image) for image in inputs.split(1)])
    step = max(float(inputs.permute(0, 2, 3, 1).amax()), 1e-6) / 254
    levels = (inputs * (1 / step)).round_().to(torch.uint8)
    weights = _packed(layer, _pack_int8_convolution)
    return torch.ops.onednn.qconv_pointwise(levels, step, 0, *weights, *_GEOMETRY, 1.0, 0, inputs.dtype, "relu", [], "")


def _pack_linear(layer: nn.Linear) -> Any:
    return torch.ops.mkldnn._reorder_linear_weight(layer.weight.detach(), 256)


def _pack_int8_linear(layer: nn.Linear) -> tuple[Any, Tensor, Tensor]:
    # With seven bits, the 16-bit sums of a CPU without VNNI cannot saturate.
    levels, scales, zeros = _quantised(layer.weight, 63)
    return torch.ops.onednn.qlinear_prepack(levels, [256, layer.in_features]), scales, zeros


def _pack_int8_convolution(layer: Any) -> tuple[Any, Tensor, Tensor, Tensor]:
    levels, scales, zeros = _quantised(layer.weight, 127)
    weight = torch.ops.onednn.qconv_prepack(levels, scales, 1.0, 0, *_GEOMETRY, [1, layer.in_channels, 56, 56])
    return weight, scales, zeros, layer.bias.float()


def _quantised(weight: Tensor, highest: int) -> tuple[Tensor, Tensor, Tensor]:
    """Give int8 weights, and each output's scale and zero point."""
    rows = weight.float().flatten(1)
    scales = rows.abs().amax(1).clamp(min=1e-12) / highest
    levels = (rows / scales[:, None]).round().to(torch.int8).view(weight.shape)
    return levels, scales, torch.zeros_like(scales, dtype=torch.int64)
