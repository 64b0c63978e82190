"""Evaluations with chosen counts, so that a test knows what every verdict must be."""

from pathlib import Path

from rangetriton.campaigns import Estimate
from rangetriton.report import Clusters, Evaluation
from rangetriton.report.record import Severity

STORED = Path(__file__).parent / "stored" / "version-1"
PLENTY = 100_000


def with_counts(sdc, trials=PLENTY, missed=0, critical=None, alarms=(0, 1000), overlap=0, **changes):
    """One campaign, "1 weight fault". `sdc` and `critical` are counts by rule; `missed` had no alarm."""
    stored = Evaluation.load(STORED / "results.json")
    campaign = stored.campaigns[0]

    def summary(rule, count):
        severity = critical and Severity(
            matrix=[[count - critical[rule], critical[rule]], [0, 0]],
            critical=Estimate.of(critical[rule], trials),
            critical_share=Estimate.of(critical[rule], count),
            frequent=[],
        )
        counts = {
            "sdc": Estimate.of(count, trials),
            "recall": Estimate.of(max(count - missed, 0), count),
            "alarms": Estimate.of(*alarms),
            "changed": Estimate.of(0, alarms[1]),
            "severity": severity,
        }
        return campaign.rules[rule].model_copy(update=counts)

    rules = {rule: summary(rule, count) for rule, count in sdc.items()}
    fields = {
        "campaigns": [campaign.model_copy(update={"rules": rules})],
        "calibration": stored.calibration.model_copy(update={"overlap": overlap}),
        "clusters": critical and Clusters.from_dict({"people": [0], "things": [1]}, ["walker", "car"]),
        "requirements": None,
        "comparisons": [],
    }
    return stored.model_copy(update=fields | changes)


def convincing(**changes):
    counts = {"sdc": {"monitor": 6000, "clipper": 20}, "critical": {"monitor": 2000, "clipper": 6}}
    return with_counts(**counts | changes)
