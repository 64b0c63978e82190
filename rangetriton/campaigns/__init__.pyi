from .api import campaign, compare, replay
from .comparison import Answer, Comparison, Difference
from .experiment import Experiment
from .fault_model import Faults
from .judges import ChangedPixels, Detections, Top1, Verdict
from .metrics import Healthy, Rates
from .replays import Replay, SiteRange
from .results import CampaignResult
from .statistics import Estimate, Paired

__all__ = [
    "Answer",
    "CampaignResult",
    "ChangedPixels",
    "Comparison",
    "Detections",
    "Difference",
    "Estimate",
    "Experiment",
    "Faults",
    "Healthy",
    "Paired",
    "Rates",
    "Replay",
    "SiteRange",
    "Top1",
    "Verdict",
    "campaign",
    "compare",
    "replay",
]
