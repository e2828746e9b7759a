"""Find the salient object in a photo by ranking on a graph."""

import lazy_loader

__version__ = "0.3.0"

# __init__.pyi lists the public names. Each is imported on first use, so that `--help` does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
