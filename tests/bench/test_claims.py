import pytest

from bench.claims import IMAGENET_CLAIMS, ONE_WEIGHT, TEN_WEIGHTS, critical_share
from tests.report.evaluations import with_counts


def cell(subject, evaluation, label):
    (campaign,) = evaluation.campaigns
    relabelled = evaluation.model_copy(update={"campaigns": [campaign.model_copy(update={"label": label})]})
    (claim,) = [claim for claim in IMAGENET_CLAIMS if (claim.subject, claim.campaign) == (subject, label)]
    return claim.cell(relabelled)


@pytest.mark.parametrize(
    ("sdcs", "missed", "verdict"), [(368, 0, "agrees"), (367, 0, "undecided"), (400, 20, "**differs**")]
)
def test_a_claim_is_judged_by_the_interval(sdcs, missed, verdict):
    found = cell("Recall", with_counts({"monitor": sdcs}, missed=missed), ONE_WEIGHT)
    assert found.endswith(f"{sdcs - missed}/{sdcs}: {verdict}")


@pytest.mark.parametrize(
    ("left", "trials", "start", "verdict"),
    [
        (100, 100_000, "400× (", "agrees"),
        (4000, 100_000, "10× (", "**differs**"),
        (0, 100, "> 6.8×", "undecided"),  # no event left is not an infinite reduction
    ],
)
def test_a_reduction_has_an_interval_too(left, trials, start, verdict):
    evaluation = with_counts({"monitor": trials * 4 // 10, "clipper": left}, trials)
    found = cell("Clipper: SDC reduction", evaluation, TEN_WEIGHTS)
    assert found.startswith(start) and found.endswith(verdict)


def test_what_was_not_run_says_so():
    evaluation = with_counts({"monitor": 5})
    assert {claim.cell(evaluation) for claim in IMAGENET_CLAIMS if claim.campaign != ONE_WEIGHT} == {
        "not run"
    }
    assert critical_share("monitor", 0.41, evaluation.campaigns[0]) == "not run"
