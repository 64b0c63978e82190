"""Fault campaigns: sampling flips, running trials, storing them and measuring rates.

The names are listed in `__init__.pyi` and imported on first use, so that stored results open without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
