"""The names of the restriction rules, and the flags that a site raises."""

from rangetriton.errors import RangetritonError

RULES = ("monitor", "ranger", "clipper", "backflip", "fmap_rescale", "fmap_avg")
MAP_RULES = ("fmap_rescale", "fmap_avg")

# Bits of the int32 that each site keeps per sample.
OUT_OF_BOUNDS = 1
NON_FINITE = 2

_BY_SPELLING = {rule.replace("_", ""): rule for rule in RULES}


def rule_named(name: str) -> str:
    """The canonical name of a rule. The paper's spellings, such as `FmapAvg`, are accepted."""
    rule = _BY_SPELLING.get(str(name).strip().lower().replace("_", "").replace("-", ""))
    if rule is None:
        raise RangetritonError(f"Unknown rule {name!r}. Choose one of: {', '.join(RULES)}.")
    return rule
