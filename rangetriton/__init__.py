"""Range supervision against hardware bit flips, on fused Triton kernels."""

import importlib
from typing import Any

# Each public name and its module, which is imported on first use.
_EXPORTS = {
    "AlarmError": "errors",
    "Bounds": "bounds",
    "BoundsError": "errors",
    "CaptureError": "errors",
    "Faults": "campaigns",
    "Flip": "faults",
    "Protected": "runtime.protected",
    "RULES": "rules",
    "RangetritonError": "errors",
    "Status": "runtime.status",
    "calibrate": "runtime.calibration",
    "campaign": "campaigns",
    "compile": "runtime.protected",
    "protect": "runtime.protected",
    "restrict": "ops.standalone",
}
__all__ = list(_EXPORTS)


def __getattr__(name: str) -> Any:
    if name not in _EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_EXPORTS[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_EXPORTS})
