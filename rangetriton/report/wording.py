"""How rules and numbers are written for a reader."""

from collections.abc import Sequence


def rule_title(rule: str) -> str:
    """The paper's spelling, such as FmapAvg."""
    return "Unprotected" if rule == "monitor" else rule.title().replace("_", "")


def percent(share: float) -> str:
    return f"{100 * share:g}%"


def listed(words: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))
