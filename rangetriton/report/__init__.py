"""From campaigns to a safety case: the stored evaluation, severity and risk, figures and the HTML report."""

import lazy_loader

# The names in __init__.pyi are imported on first use: drawing needs no torch, and gathering no matplotlib.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
