from collections import Counter

import pytest

from rangetriton.errors import RangetritonError
from rangetriton.report import Clusters, severity_of, with_clusters
from tests.report.conftest import CLASS_NAMES

CLUSTER = [0, 1, 1, 2]


def test_severity_equals_a_count_of_the_trial_table(run):
    result = run.results[2]
    wrong = [
        (row["truth"], row["predicted"])
        for row in result.trials.to_pylist()
        if (row["rule"], row["outcome"]) == ("monitor", "sdc")
    ]
    critical = Counter(
        (truth, predicted) for truth, predicted in wrong if CLUSTER[predicted] > CLUSTER[truth]
    )
    cells = Counter((CLUSTER[truth], CLUSTER[predicted]) for truth, predicted in wrong)

    found = severity_of(result, "monitor", run.evaluation.clusters)
    assert 0 < critical.total() < len(wrong)
    assert found.matrix == [[cells[row, column] for column in range(3)] for row in range(3)]
    assert (found.critical_share.count, found.critical_share.total) == (critical.total(), len(wrong))
    assert (found.critical.count, found.critical.total) == (critical.total(), 300)
    assert [confusion.count for confusion in found.frequent] == sorted(critical.values(), reverse=True)
    first = found.frequent[0]
    assert critical[CLASS_NAMES.index(first.truth), CLASS_NAMES.index(first.predicted)] == first.count


def test_new_clusters_are_counted_from_the_stored_trials(run):
    reverse = Clusters.from_dict({"rest": [3], "vehicles": [1, 2], "people": [0]}, CLASS_NAMES)
    before, after = (
        evaluation.campaigns[2].rules["monitor"].severity.matrix
        for evaluation in (run.evaluation, with_clusters(run.evaluation, reverse, run.folder))
    )
    assert after == [row[::-1] for row in before[::-1]]


def test_new_clusters_refuse_absent_or_other_trials(run, tmp_path):
    evaluation, (first, second, _) = run.evaluation, run.evaluation.campaigns
    with pytest.raises(RangetritonError, match="holds no campaign"):
        with_clusters(evaluation, evaluation.clusters, tmp_path)
    for folder, message in [(second.folder, "another campaign"), (None, "not kept")]:
        moved = evaluation.model_copy(update={"campaigns": [first.model_copy(update={"folder": folder})]})
        with pytest.raises(RangetritonError, match=message):
            with_clusters(moved, evaluation.clusters, run.folder)


def test_clusters_of_fewer_classes_are_refused(run):
    with pytest.raises(RangetritonError, match="is in no cluster"):
        severity_of(run.results[2], "monitor", Clusters.from_dict({"a": [0], "b": [1]}, ["x", "y"]))
