"""What describes a node: colour, texture, spectrum and the pretrained networks."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach(__name__, ["dino", "vgg", "vit"])
