import copy
import os
from pathlib import Path

import huggingface_hub.constants  # noqa: F401  # it finds its cache on import, which must precede `in_empty_folder`
import pytest
import torch
from hypothesis import settings
from safetensors.torch import save_file
from torchvision.models.vgg import cfgs, make_layers

import torchsal
from tests.helpers import MR, SAMPLES, call_main
from torchsal.methods import METHODS

settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def shared():
    if not os.environ.get("TORCHSAL_SHARED"):
        pytest.skip("TORCHSAL_SHARED does not name a folder with data/ and images/")
    return Path(os.environ["TORCHSAL_SHARED"]).resolve()


@pytest.fixture(params=[pytest.param(name, marks=pytest.mark.gpu_check) for name in ("cpu", "cuda")])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return torch.device(request.param)


@pytest.fixture(scope="session")
def vgg_file(tmp_path_factory):
    """Real VGG19 weights if TORCHSAL_VGG19 names some. Seeded random ones serve all tests but those of accuracy."""
    if os.environ.get("TORCHSAL_VGG19"):
        return Path(os.environ["TORCHSAL_VGG19"]).resolve()
    path = tmp_path_factory.mktemp("weights") / "vgg19.safetensors"
    with torch.random.fork_rng():
        torch.manual_seed(0)
        save_file({f"features.{k}": v * 2 for k, v in make_layers(cfgs["E"])[:27].state_dict().items()}, path)
    return path


@pytest.fixture(scope="session")
def options(vgg_file):
    def for_method(method):
        if method in ("paper", "paper-high"):
            return {"weights": vgg_file}
        network = method.partition("-")[0]
        return {"weights": os.environ.get(f"TORCHSAL_{network.upper()}") or None} if "dino" in network else {}

    return for_method


@pytest.fixture(scope="session")
def load(options):
    """Give a fresh copy of a method's model."""
    models = {}

    def fresh(method, **more):
        if set(more) - {"precision", "prior"}:
            return torchsal.load(method, **options(method), **more)
        key = method, *more.items()
        if key not in models:
            models[key] = torchsal.load(method, **options(method), **more)
        return copy.deepcopy(models[key])

    return fresh


@pytest.fixture(params=METHODS)
def method(request):
    return request.param


@pytest.fixture
def model(load, method):
    return load(method)


@pytest.fixture(params=["float32", "auto"])
def precise(request, load, method):
    """The method in float32, and in the faster precision that this machine gives it: bfloat16 or int8."""
    model = load(method) if request.param == "auto" else load(method, precision="float32")
    if request.param == "auto" and model.precision == "float32":
        pytest.skip("only float32 applies here")
    return model


@pytest.fixture
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def detect(run, in_empty_folder):
    """Run the command from in/ to out/, with a method that needs no network."""
    return lambda *more: run("detect", "in", "-o", "out", *MR, *more)


@pytest.fixture(scope="session")
def photos():
    """The astronaut, the cat and the coffee, as one uint8 batch."""
    images = [torchsal.read_image(path)[None] for path in sorted(SAMPLES.glob("*.jpg"))[:3]]
    return torch.cat([torch.nn.functional.interpolate(i, (224, 224), mode="bilinear", antialias=True) for i in images])


@pytest.fixture
def run(monkeypatch, capsys):
    """Run the command in this process."""
    return lambda *arguments: call_main(arguments, monkeypatch, capsys)
