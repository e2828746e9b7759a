"""A caller's autocast reaches no public stage, at any size."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

import torchsal
from tests.helpers import same, seeded
from torchsal.ops.resample import resize

IMAGES, FEATURES = torch.rand(2, 3, 64, 64, generator=seeded()), torch.rand(2, 16, 40, generator=seeded(1))
IDS = resize(torch.arange(16.0).view(1, 1, 4, 4), (64, 64)).round().long()[:, 0].expand(2, -1, -1)
LINKED, MAPS = ~torch.eye(16, dtype=torch.bool).expand(2, -1, -1), IMAGES[:, :1]
STAGES = {
    "affinity": (FEATURES, LINKED),
    "border_prior": (FEATURES[..., :4],),
    "borders": (IDS, 16),
    "crop_around_object": (IMAGES, MAPS, 24, None, 1.0),
    "diffuse": (MAPS, IMAGES * 50),
    "edges": (IDS, torchsal.borders(IDS, 16)),
    "guided_upsample": (MAPS[..., ::4, ::4], (IMAGES * 255).byte()),
    "lab_histograms": (IMAGES * 100, IDS, 16),
    "lbp": (MAPS * 100,),
    "log_gabor": (MAPS,),
    "paint": (FEATURES[..., 0], IDS),
    "patch_affinity": (FEATURES,),
    "pca_lowrank": (FEATURES, 4),
    "pca_subspace": (FEATURES, 4),
    "pool": (IMAGES[..., ::8, ::8], IDS, 16),
    "rank": (FEATURES @ FEATURES.mT, FEATURES[..., :2]),
    "rescale": (FEATURES,),
    "salient_box": (MAPS, 0.999),
    "salient_patches": (MAPS, 4, 3),
    "slic": (IMAGES * 100, 16),
    "smart_crop": (IMAGES, MAPS, (24, 16)),
    "spectral_residual": (IMAGES,),
    "to_lab": (IMAGES,),
}


@pytest.mark.parametrize(
    "name",
    [
        name
        for name in sorted(set(torchsal.__all__) - {"Ranker", "make_hints"})
        if getattr(getattr(torchsal, name), "__module__", "").startswith(("torchsal.ops", "torchsal.features"))
    ],
)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_stage_ignores_autocast_and_takes_its_tensors(name, dtype, device):
    stage = getattr(torchsal, name)
    given = [a.to(device) if torch.is_tensor(a) else a for a in STAGES[name]]
    halves = [a.to(dtype) if torch.is_tensor(a) and a.is_floating_point() else a for a in given]
    widened = [a.float() if torch.is_tensor(a) and a.is_floating_point() else a for a in halves]
    expected = stage(*widened)
    with torch.autocast(device.type, dtype):
        torch.testing.assert_close(stage(*widened), expected)
        for result, wanted in zip(tree_leaves(stage(*halves)), tree_leaves(expected), strict=True):
            torch.testing.assert_close(result, wanted.to(result.dtype))


@pytest.mark.parametrize("method", ["dinov2-fast", "dino-fast"])
@pytest.mark.parametrize("size", [(40, 60), (300, 400), (720, 960), (1300, 2000)])
def test_a_model_ignores_autocast_at_every_size(model, photos, size, device):
    model, photo = model.to(device), resize(photos[2:], size).to(device)
    expected = model(photo)
    for dtype in torch.float16, torch.bfloat16:
        with torch.autocast(device.type, dtype):
            maps = model(photo)
        assert maps.dtype == torch.float32 and same(maps[..., ::4, ::4], expected[..., ::4, ::4], 1e-5)
