"""Errors that a user can cause and fix. The command line prints them without a traceback."""

import difflib
from collections.abc import Iterable
from typing import Any


class RangetritonError(ValueError):
    """Bad input. The message names the cause and what to do."""


class BoundsError(RangetritonError):
    """Bounds that cannot be read, or that belong to another model."""


class CaptureError(RangetritonError):
    """A module that cannot be turned into a graph."""


class AlarmError(RuntimeError):
    """A call flagged samples under `on_alarm="raise"`. `status` says which."""

    status: Any = None


def choices(wanted: str, valid: Iterable[str], most: int = 12) -> str:
    """The valid names for an error message; of a long list, those closest to `wanted`."""
    names = list(valid)
    if len(names) <= most:
        return ", ".join(names)
    closest = difflib.get_close_matches(wanted, names, n=most, cutoff=0)
    return f"{', '.join(closest)} and {len(names) - most} more"
