"""From campaigns to a safety case: the stored evaluation, severity and risk, figures and the HTML report."""

from rangetriton.report.clusters import Clusters
from rangetriton.report.record import Evaluation, Setup
from rangetriton.report.requirements import Requirements
from rangetriton.report.severity import Risk, risk, severity, with_clusters

__all__ = ["Clusters", "Evaluation", "Requirements", "Risk", "Setup", "risk", "severity", "with_clusters"]
