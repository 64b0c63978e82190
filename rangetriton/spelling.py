"""When two names that people wrote mean the same class."""

import unicodedata


def plain_name(name: str | int) -> str:
    """The same for any case, spacing or Unicode form, and for `_` against a space."""
    return " ".join(unicodedata.normalize("NFC", str(name)).casefold().replace("_", " ").split())
