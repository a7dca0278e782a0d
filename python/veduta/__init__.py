"""Scene recognition that shows its evidence, on a CPU.

The names in `__init__.pyi` are imported on first use, so that inference does not import
scikit-learn.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
