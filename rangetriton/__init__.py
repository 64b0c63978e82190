"""Range supervision against hardware bit flips, on fused Triton kernels."""

import importlib
from typing import Any

# Each public name and its module, which is imported on first use.
_EXPORTS = {
    "AlarmError": "errors",
    "Bounds": "bounds",
    "BoundsError": "errors",
    "CampaignResult": "campaigns",
    "CaptureError": "errors",
    "ChangedPixels": "campaigns",
    "Comparison": "campaigns",
    "Detections": "campaigns",
    "Estimate": "campaigns",
    "Experiment": "campaigns",
    "Faults": "campaigns",
    "Flip": "faults",
    "Protected": "runtime.protected",
    "RULES": "rules",
    "RangetritonError": "errors",
    "Status": "runtime.status",
    "Verdict": "campaigns",
    "calibrate": "runtime.calibration",
    "campaign": "campaigns",
    "compare": "campaigns",
    "compile": "runtime.protected",
    "evaluate": "cli.evaluation",
    "export": "exporting",
    "protect": "runtime.protected",
    "replay": "campaigns",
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
