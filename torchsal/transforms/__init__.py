"""Put saliency maps into a torchvision v2 pipeline, and use them there."""

from torchsal.transforms.carrying import CarrySaliency
from torchsal.transforms.cutmix import SaliencyCutMix
from torchsal.transforms.samples import AddSaliency, SaliencyMap
from torchsal.transforms.saved import WithMaps

__all__ = ["AddSaliency", "CarrySaliency", "SaliencyCutMix", "SaliencyMap", "WithMaps"]
