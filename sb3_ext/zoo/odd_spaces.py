"""Unusual whitespace characters, which get into a config when it is copied from a web page."""

import re
import unicodedata

ODD_SPACE = re.compile("[\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000]")
"""Characters that look like a space or are invisible, but that neither YAML nor Python treats as whitespace."""


def describe_odd_space(character: str) -> str:
    """The error message for an ``ODD_SPACE`` character. The caller puts the key or the line in front of it."""
    name = unicodedata.name(character).lower()
    return f"holds a {name} (U+{ord(character):04X}), as text copied from a web page may. Retype it with plain spaces."
