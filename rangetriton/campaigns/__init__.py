"""Fault campaigns: sampling flips, running trials, storing them and measuring rates."""

from rangetriton.campaigns.comparison import Answer, Comparison, Difference
from rangetriton.campaigns.fault_model import Faults
from rangetriton.campaigns.metrics import Healthy, Rates
from rangetriton.campaigns.results import CampaignResult
from rangetriton.campaigns.statistics import Estimate, Paired

__all__ = [
    "Answer",
    "CampaignResult",
    "Comparison",
    "Difference",
    "Estimate",
    "Faults",
    "Healthy",
    "Paired",
    "Rates",
]
