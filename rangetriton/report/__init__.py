"""From campaigns to a safety case: the stored evaluation, severity and risk, figures and the HTML report."""

from rangetriton.report import figures
from rangetriton.report.case import SafetyCase, safety_case
from rangetriton.report.checks import Verdict
from rangetriton.report.clusters import Clusters
from rangetriton.report.evidence import gather
from rangetriton.report.page import render_report, write_report
from rangetriton.report.record import Evaluation, Setup
from rangetriton.report.requirements import Requirements
from rangetriton.report.severity import Risk, risk, severity_of, with_clusters

__all__ = [
    "Clusters",
    "Evaluation",
    "Requirements",
    "Risk",
    "SafetyCase",
    "Setup",
    "Verdict",
    "figures",
    "gather",
    "render_report",
    "risk",
    "safety_case",
    "severity_of",
    "with_clusters",
    "write_report",
]
