"""Fault campaigns: sampling flips, running trials, storing them and measuring rates."""

from rangetriton.campaigns.api import campaign, compare, replay
from rangetriton.campaigns.comparison import Answer, Comparison, Difference
from rangetriton.campaigns.experiment import Experiment
from rangetriton.campaigns.fault_model import Faults
from rangetriton.campaigns.judges import ChangedPixels, Detections, Top1, Verdict
from rangetriton.campaigns.metrics import Healthy, Rates
from rangetriton.campaigns.replays import Replay, SiteRange
from rangetriton.campaigns.results import CampaignResult
from rangetriton.campaigns.statistics import Estimate, Paired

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
