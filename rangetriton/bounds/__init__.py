"""The normal range of every site, and the files that hold it."""

from rangetriton.bounds.table import Bounds, Selection, SiteBounds

__all__ = ["Bounds", "Selection", "SiteBounds"]
