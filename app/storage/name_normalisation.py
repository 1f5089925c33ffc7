"""A canonical form for comparing user-supplied names."""

import unicodedata


def normalise_name(name: str) -> str:
    """Return `name` stripped, NFC-normalised and case-folded.

    >>> normalise_name(" ZOE\\u0308") == normalise_name("zo\\u00eb")
    True
    """
    return unicodedata.normalize("NFC", name.strip()).casefold()
