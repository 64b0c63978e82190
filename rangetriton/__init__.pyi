from .bounds import Bounds
from .campaigns import (
    CampaignResult,
    ChangedPixels,
    Comparison,
    Detections,
    Estimate,
    Experiment,
    Faults,
    Verdict,
    campaign,
    compare,
    replay,
)
from .cli.evaluation import evaluate
from .errors import AlarmError, BoundsError, CaptureError, RangetritonError
from .exporting import export
from .faults import Flip
from .ops.standalone import restrict
from .rules import RULES
from .runtime.calibration import calibrate
from .runtime.protected import Protected, compile, protect
from .runtime.status import Status

__all__ = [
    "RULES",
    "AlarmError",
    "Bounds",
    "BoundsError",
    "CampaignResult",
    "CaptureError",
    "ChangedPixels",
    "Comparison",
    "Detections",
    "Estimate",
    "Experiment",
    "Faults",
    "Flip",
    "Protected",
    "RangetritonError",
    "Status",
    "Verdict",
    "calibrate",
    "campaign",
    "compare",
    "compile",
    "evaluate",
    "export",
    "protect",
    "replay",
    "restrict",
]
