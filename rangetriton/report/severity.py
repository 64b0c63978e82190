"""How harmful the silent corruptions are."""

from collections import Counter
from pathlib import Path

from rangetriton.campaigns import CampaignResult, Estimate
from rangetriton.errors import RangetritonError
from rangetriton.report.clusters import Clusters
from rangetriton.report.record import CampaignSummary, Confusion, Evaluation, Severity

FREQUENT_CONFUSIONS = 10


def severity_of(result: CampaignResult, rule: str, clusters: Clusters) -> Severity:
    """The rule's cluster confusion matrix, its critical SDCs and the most frequent of those."""
    sdc, confusions = result[rule].sdc, result.confusions(rule)
    if confusions.total() != sdc.count:
        raise RangetritonError("Severity needs a classifier: this campaign's trials have no predicted class.")
    matrix = [[0] * len(clusters.names) for _ in clusters.names]
    critical: Counter[tuple[int, int]] = Counter()
    for (truth, predicted), count in sorted(confusions.items()):
        if max(truth, predicted) >= len(clusters.of_class):
            raise RangetritonError(f"Class {max(truth, predicted)} is in no cluster. Name all the classes.")
        matrix[clusters.of_class[truth]][clusters.of_class[predicted]] += count
        if clusters.is_critical(truth, predicted):
            critical[truth, predicted] = count
    return Severity(
        matrix=matrix,
        critical=Estimate.of(critical.total(), sdc.total, result.manifest.alpha),
        critical_share=Estimate.of(critical.total(), sdc.count, result.manifest.alpha),
        frequent=[
            Confusion(
                truth=clusters.class_names[truth], predicted=clusters.class_names[predicted], count=count
            )
            for (truth, predicted), count in critical.most_common(FREQUENT_CONFUSIONS)
        ],
    )


def with_clusters(evaluation: Evaluation, clusters: Clusters, folder: str | Path) -> Evaluation:
    """The evaluation under other clusters, counted again from the trials stored beside it in `folder`."""

    def recounted(campaign: CampaignSummary) -> CampaignSummary:
        if campaign.folder is None:
            raise RangetritonError(f"New clusters need the trials of {campaign.label}, which were not kept.")
        result = CampaignResult.load(Path(folder, campaign.folder))
        stored, found = campaign.manifest, result.manifest
        if (stored.settings, stored.subject) != (found.settings, found.subject):
            raise RangetritonError(f"{Path(folder, campaign.folder)} holds another campaign. Evaluate again.")
        rules = {
            rule: own.model_copy(update={"severity": severity_of(result, rule, clusters)})
            for rule, own in campaign.rules.items()
        }
        return campaign.model_copy(update={"rules": rules})

    campaigns = [recounted(campaign) for campaign in evaluation.campaigns]
    return evaluation.model_copy(update={"campaigns": campaigns, "clusters": clusters})
