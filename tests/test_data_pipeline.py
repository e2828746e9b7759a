import os
import pickle
import shutil

import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, default_collate
from torchvision import tv_tensors
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torchsal
from tests.helpers import BLUE, RED, ROOT, as_pil, iou, save_scene, scene
from torchsal.transforms import AddSaliency, CarrySaliency, SaliencyCutMix, WithMaps
from torchsal.transforms.samples import with_map

AUGMENT = v2.Compose([v2.ToImage(), v2.RandomCrop(50), v2.RandomHorizontalFlip(1)])


@pytest.fixture
def folder(tmp_path):
    for index, orientation in enumerate((1, 3, 6, 2)):
        exif = Image.Exif()
        exif[0x0112] = orientation
        save_scene(tmp_path / f"photos/class{index % 2}/{index}.jpg", 8 - index, exif=exif, quality=95)
    return tmp_path / "photos"


def lies_on_the_disc(mask, image):
    return iou(mask[0], image[0] > 140) > 0.8


@pytest.mark.parametrize("start", ["fork", "forkserver", "spawn"])
def test_workers_get_the_loaded_model_and_the_mask_follows_later_transforms(folder, start, tmp_path):
    prior = shutil.copy(ROOT / "torchsal/methods/dinov2/supervised.safetensors", tmp_path)
    dataset = ImageFolder(folder, v2.Compose([AddSaliency("dinov2-fast", prior=prior), AUGMENT]))
    # A worker that loaded the model itself would now fail.
    os.remove(prior)
    ((images, masks), labels) = next(iter(DataLoader(dataset, 4, num_workers=1, multiprocessing_context=start)))
    assert labels.tolist() == [0, 0, 1, 1] and all(map(lies_on_the_disc, masks, images, strict=True))


def test_a_pickled_transform_holds_no_weights():
    pickled, (image, _) = pickle.dumps(AddSaliency("dinov2-fast")), scene((70, 55, 30, RED))
    assert len(pickled) < 10_000 and lies_on_the_disc(pickle.loads(pickled)(image)[1], image)


def test_a_dict_sample_gets_a_key():
    image, _ = scene((70, 55, 30, (220, 40, 40)))
    sample = AddSaliency("mr")({"label": torch.tensor(3), "image": tv_tensors.Image(image)})
    assert isinstance(sample["saliency"], tv_tensors.Mask) and lies_on_the_disc(sample["saliency"], image)


def test_saved_maps_are_served_with_their_photos(folder, run, tmp_path):
    run("detect", folder, "-o", tmp_path / "maps", "--method", "mr")
    samples = list(WithMaps(ImageFolder(folder), tmp_path / "maps", AUGMENT))
    assert [label for _, label, _ in samples] == [0, 0, 1, 1]
    assert all(lies_on_the_disc(mask, image) for image, _, mask in samples)
    with pytest.raises(ValueError, match="give resizes and crops to WithMaps"):
        WithMaps(ImageFolder(folder, AUGMENT), tmp_path / "maps")[0]
    (tmp_path / "maps/class1/3.png").unlink()
    with pytest.raises(torchsal.TorchsalError, match=r"3\.jpg"):
        WithMaps(ImageFolder(folder), tmp_path / "maps")


@pytest.mark.parametrize("size", [(60, 80), (60, 60)])
@pytest.mark.parametrize("loader", ["as stored", "upright"])
def test_maps_fit_tensors_of_turned_photos(tmp_path, run, size, loader):
    (tmp_path / "photos/a").mkdir(parents=True)
    for orientation in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = orientation
        as_pil(scene((22, 20, 13, RED), size=size)[0]).save(
            tmp_path / f"photos/a/{orientation}.jpg", exif=exif, quality=95
        )
    run("detect", tmp_path / "photos", "-o", tmp_path / "maps", "--method", "mr")
    dataset = ImageFolder(
        tmp_path / "photos", v2.ToImage(), **{"loader": torchsal.read_image} if loader == "upright" else {}
    )
    assert all(lies_on_the_disc(mask, image) for image, _, mask in WithMaps(dataset, tmp_path / "maps"))


def test_the_map_of_a_replaced_photo_is_not_served(folder, run, tmp_path):
    run("detect", folder, "-o", tmp_path / "maps", "--method", "mr")
    dataset = WithMaps(ImageFolder(folder.rename(tmp_path / "moved")), tmp_path / "maps")
    assert len(dataset[0]) == 3
    save_scene(tmp_path / "moved/class0/0.jpg", seed=1)
    with pytest.raises(torchsal.TorchsalError, match="run torchsal detect again"):
        dataset[0]


@pytest.mark.parametrize("policy", [v2.RandAugment(3), v2.TrivialAugmentWide(), v2.AutoAugment()])
@pytest.mark.parametrize("form", [as_pil, tv_tensors.Image])
def test_a_policy_moves_the_map_as_it_moves_the_image(policy, form):
    image, (disc,) = scene((60, 50, 30, RED))
    sample, moved = with_map((form(image), 7), disc.float()), 0
    for seed in range(12):
        torch.manual_seed(seed)
        alone = policy(sample[0])
        torch.manual_seed(seed)
        changed, label, mask = CarrySaliency(policy)(sample)
        assert type(changed) is type(sample[0]) and label == 7 and isinstance(mask, tv_tensors.Mask)
        pixels = v2.functional.to_image(changed).float()
        assert form is as_pil or torch.equal(changed, alone)
        # Whatever became of its colour, the disc is the only region without grain.
        assert (pixels[:, mask[0] > 0] == pixels[:, mask[0] > 0].median(1, keepdim=True).values).float().mean() > 0.88
        moved += not torch.equal(mask, sample[2])
    assert moved > 0


@pytest.mark.parametrize("mix", [v2.CutMix(num_classes=2), v2.MixUp(num_classes=2), SaliencyCutMix(num_classes=2)])
def test_a_classification_recipe_mixes_maps_with_their_images(folder, mix):
    recipe = [v2.ToImage(), v2.Resize((48, 48)), v2.RandAugment(), AddSaliency("mr"), v2.RandomHorizontalFlip()]
    recipe += [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.5] * 3), v2.RandomErasing()]
    (images, maps), labels = default_collate(list(ImageFolder(folder, v2.Compose(recipe))))
    images[:, :1] = maps
    mix = mix if isinstance(mix, SaliencyCutMix) else CarrySaliency(mix)
    torch.manual_seed(0)
    (mixed, mixed_maps), soft = mix((images, maps), labels)
    assert torch.equal(mixed[:, :1], mixed_maps) and not torch.equal(mixed_maps, maps)
    assert soft.shape == (4, 2) and soft.sum(1).tolist() == pytest.approx([1] * 4)


@pytest.mark.parametrize("boxes", [[[0, 0, 0, 0]], [[30, 20, 90, 80]], [[0, 0, 0, 0], [30, 20, 90, 80]]])
def test_a_detection_recipe_keeps_the_map_whatever_boxes_it_drops(boxes):
    image, _ = scene((60, 50, 30, RED))
    target = {
        "boxes": tv_tensors.BoundingBoxes(boxes, format="XYXY", canvas_size=(120, 160)),
        "labels": torch.arange(len(boxes)),
        "masks": tv_tensors.Mask(torch.zeros(len(boxes), 120, 160)),
    }
    recipe = [
        v2.ToImage(),
        AddSaliency("mr"),
        v2.RandomZoomOut(),
        v2.RandomHorizontalFlip(),
        v2.SanitizeBoundingBoxes(),
    ]
    image, target, mask = v2.Compose(recipe)(as_pil(image), target)
    assert len(target["masks"]) == sum(map(any, boxes)) and isinstance(mask, tv_tensors.Mask)
    assert lies_on_the_disc(mask, image)


def test_saliency_cutmix_pastes_the_object_and_weighs_labels_by_what_shows(device):
    scenes = [scene((30, 30, 16, RED)), scene((125, 85, 16, BLUE)), scene((125, 85, 16, RED))]
    images, maps = torch.stack([image for image, _ in scenes]), torch.stack([discs[0] for _, discs in scenes]).float()
    cutmix = SaliencyCutMix(alpha=1e4, num_classes=3, method="mr")
    mixed, labels, _ = cutmix(images.to(device), torch.arange(3, device=device), maps.to(device))
    for index in range(3):
        assert torch.equal(mixed.cpu()[index][:, maps[index - 1] > 0], images[index - 1][:, maps[index - 1] > 0])
    # The third picture's own disc is covered by the second's. The first keeps as much of its own as the window spares.
    assert labels[2].tolist() == pytest.approx([0, 1, 0], abs=0.01)
    shown = float((mixed.cpu()[0] == images[0]).all(0)[maps[0] > 0].float().mean())
    assert labels[0].tolist() == pytest.approx([shown / (1 + shown), 0, 1 / (1 + shown)], abs=0.01)
    either = v2.RandomChoice([cutmix, v2.CutMix(num_classes=3)])
    assert all(either(images / 255, torch.arange(3))[1].shape == (3, 3) for _ in range(4))
