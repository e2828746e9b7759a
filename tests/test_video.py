"""Ranking across frames, and following a chosen object."""

import weakref

import pytest
import torch
import torch.nn.functional as F

import torchsal
from tests.helpers import BLUE, RED, iou, same, scene, seeded
from torchsal.inference import steadying, video
from torchsal.ops.temporal import rank_over_links

SMALL = {"method": "dinov2-fast", "glance_size": 140, "working_size": 160}


def test_the_iteration_tends_to_the_closed_form():
    values, fixed = torch.rand(2, 5, generator=seeded()), torch.rand(1, 5, generator=seeded(1))
    weights = torch.rand(2, 5, 3, generator=seeded(2)).softmax(-1)
    patches = torch.randint(15, (2, 5, 3), generator=seeded(3))
    outer, inner = torch.zeros(10, 15).scatter_add(1, patches.flatten(0, 1), weights.flatten(0, 1)).split([5, 10], 1)
    expected = torch.linalg.solve(torch.eye(10) - 0.8 * inner, 0.2 * values.flatten() + 0.8 * outer @ fixed[0])
    assert torch.allclose(rank_over_links(values, fixed, weights, patches, 0.8, 80).flatten(), expected, atol=1e-5)


def steadied(units, logits):
    steadier, offsets = steadying.Steadier(), []
    for batch in zip(units.split(4), logits.split(4), strict=True):
        steadier.add(*batch)
        offsets.append(steadier.take(is_last=False))
    return logits + torch.cat([part for part in [*offsets, steadier.take(is_last=True)] if part is not None])


def test_a_part_that_drops_out_for_a_frame_is_kept_and_a_cut_leaves_no_ghost():
    first, second = F.normalize(torch.randn(2, 1, 16, 256, generator=seeded()), dim=-1)
    units, logits = (
        torch.cat([first.expand(11, -1, -1), second, first.expand(5, -1, -1)]),
        torch.full((17, 1, 8, 8), -6.0),
    )
    logits[:, :, :4] = 6
    logits[5] = logits[11] = -6
    result = steadied(units, logits)
    assert (result[5, :, :3] > 0).all() and (result[5, :, 5:] < 0).all()
    assert (result[11] < -5.5).all()


@pytest.mark.parametrize("method", ["dinov2-fast", "dinov2-fine"])
def test_a_still_clip_and_a_cut_give_the_photos_maps(photos, options, device, method):
    settings = (
        SMALL
        | {"method": method, "device": device}
        | options(method)
        | ({"look_size": 140} if "fine" in method else {})
    )
    maps = list(torchsal.detect_video([photos[1]] * 3 + [photos[2]] * 2, **settings))
    expected = [torchsal.detect(photos[index], **settings) for index in (1, 2)]
    assert len(maps) == 5 and same(maps[2], expected[0]) and same(maps[3], expected[1])


def test_maps_come_a_few_frames_late_and_old_frames_are_let_go(monkeypatch):
    alive, prepare, drawn = weakref.WeakSet(), video.prepare, []
    monkeypatch.setattr(video, "prepare", lambda *given: alive.add(pending := prepare(*given)) or pending)
    frames = (drawn.append(1) or scene((40 + step, 60, 25, RED))[0] for step in range(30))
    for count, _ in enumerate(torchsal.detect_video(frames, **SMALL | {"glance_size": 70, "working_size": 64}), 1):
        assert len(drawn) - count <= 16 and len(alive) <= 20
    assert count == 30


@pytest.mark.parametrize("hints", [{"clicks": [(115, 85)]}, {"box": (72, 60, 122, 110), "frame": 6}])
def test_a_hint_on_one_frame_chooses_the_object_in_all(hints):
    scenes = [scene((40 + 3 * step, 30, 24, RED), (115 - 3 * step, 85, 22, BLUE)) for step in range(9)]
    maps = torchsal.detect_video((image for image, _ in scenes), **SMALL, **hints)
    assert min(iou(saliency, masks[1]) for saliency, (_, masks) in zip(maps, scenes, strict=True)) > 0.85


def test_wrong_arguments_are_named(photos):
    for arguments, words in (
        ({"source": photos, "clicks": [(9, 9)], "frame": 3, **SMALL}, "no frame 3"),
        ({"source": photos, "clicks": [(9, 9)], "method": "mr"}, "only the dinov2"),
        ({"source": b"video"}, "path or an iterable"),
        ({"source": "nowhere.mp4", "method": "ft"}, "No such file"),
    ):
        with pytest.raises(torchsal.TorchsalError, match=words):
            list(torchsal.detect_video(**arguments))
