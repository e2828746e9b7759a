"""Export a `dinov2` method as one ONNX file, which needs neither torch nor torchsal to run."""

import logging
import warnings
from pathlib import Path
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torchsal.errors import UsageError, require
from torchsal.inference.models import load_predictor
from torchsal.inference.predictor import Predictor
from torchsal.io.stamps import Stamp
from torchsal.io.writing import check_output_file, only_over, write_file
from torchsal.methods import Options, resolve
from torchsal.methods.dinov2.network import DinoV2Settings, SaliencyNetwork
from torchsal.methods.dinov2.refiner import GUIDE_SCALE

_KIND = "onnx-model"
_OPSET = 20


class AnySize(nn.Module):
    """Runs a predictor without choosing by size in Python, which an export would freeze at its example's."""

    def __init__(self, predictor: Predictor) -> None:
        super().__init__()
        self.predictor = predictor

    def forward(self, image: Tensor) -> tuple[Tensor, Tensor]:
        """Turn (B, 3, H, W) uint8 RGB into (B, 1, H, W) maps and (B,) confidences."""
        size, side = image.shape[2:], self.predictor.settings.working_size
        network = cast(SaliencyNetwork, self.predictor.network)
        output = self.predictor.forward_intermediates(_shrink(image, side))

        def second_pass(scores: Tensor, image: Tensor) -> Tensor:
            return network.upsample(scores, _shrink(image, GUIDE_SCALE * side))

        def plain(scores: Tensor, _: Tensor) -> Tensor:
            return F.interpolate(scores, (GUIDE_SCALE * side,) * 2, mode="bilinear")

        scores = torch.cond(self.predictor.is_large(size), second_pass, plain, (output.scores, image))
        # As in `enlarge`, scores are sharpened at the larger of the two sizes.
        larger = cast(list[int], [torch.sym_max(length, side) for length in size])
        return _resize(network.sharpen(F.interpolate(scores, larger, mode="bilinear")), size).clamp(
            0, 1
        ), output.confidence


def export_onnx(path: Path, method: str | None, options: Options, overwrite: bool = False) -> None:
    """Write a method in float32, with its backbone and prior."""
    method, settings = resolve(method, options)
    require(isinstance(settings, DinoV2Settings), f"only the dinov2 methods export: {method} needs ops that ONNX lacks")
    check_output_file(path, (".onnx",), guard := only_over(_KIND, overwrite))
    try:
        import onnxscript
    except ImportError:
        raise UsageError("torchsal onnx needs the extra [onnx]: pip install onnx onnxscript") from None

    def cummax(rows: Any, dim: int) -> tuple[Any, Any]:
        """ONNX has no running maximum, but a pool over all that lies before is one. Its indices are never used."""
        op: Any = onnxscript.opset20
        pooled = op.MaxPool(op.Unsqueeze(rows, [1]), kernel_shape=[rows.shape[1]], pads=[rows.shape[1] - 1, 0])
        return op.Squeeze(pooled[0], [1]), op.Squeeze(pooled[1], [1])

    model = AnySize(load_predictor(method, torch.device("cpu"), options | {"precision": "float32"})).eval()
    example, free = torch.zeros(2, 3, 333, 517, dtype=torch.uint8), {0: "batch", 2: "height", 3: "width"}
    # The exporter warns of its own internals, and of torchvision's ops, none of which concerns the user.
    for name in "torch.onnx", "onnxscript", "onnx_ir":
        logging.getLogger(name).setLevel(logging.ERROR)
    with warnings.catch_warnings(action="ignore"):
        keywords: Any = {"input_names": ["image"], "output_names": ["map", "confidence"]}
        keywords["custom_translation_table"] = {torch.ops.aten.cummax.default: cummax}
        program = torch.onnx.export(
            model, (example,), dynamic_shapes=(free,), opset_version=_OPSET, verbose=False, **keywords
        )
    assert program is not None
    proto = program.model_proto
    _tidy(proto.graph)
    proto.metadata_props.add(key="torchsal", value=str(Stamp(_KIND)))
    write_file(path, proto.SerializeToString(), guard)


def _tidy(graph: Any) -> None:
    """Drop the notes, whose stack traces hold local paths, and the unused constants, which onnxruntime warns of."""
    graphs, used = [graph], set()
    while graphs:
        current = graphs.pop()
        for part in current, *current.node, *current.value_info:
            part.ClearField("metadata_props")
        for node in current.node:
            used.update(node.input)
            graphs += [attribute.g for attribute in node.attribute if attribute.HasField("g")]
    for constant in [constant for constant in graph.initializer if constant.name not in used]:
        graph.initializer.remove(constant)


def _shrink(image: Tensor, side: int) -> Tensor:
    """Resizing bytes rounds after each axis, and a doubtful photo's map can tell."""
    return _resize(_resize(image.float(), (image.shape[2], side)).round(), (side, side)).round()


def _resize(planes: Tensor, size: tuple[int, ...]) -> Tensor:
    return F.interpolate(planes, size, mode="bilinear", antialias=True)
