"""Spaces that get into a config when it is copied from a web page."""

import re
import unicodedata

ODD_SPACE = re.compile("[\u00a0\u2000-\u200d\u202f\u205f\u2060\u3000]")
"""Characters that look like a space or like nothing, and that neither YAML nor Python takes for one."""


def describe_odd_space(character: str) -> str:
    """The rest of a sentence about text that holds one of the ``ODD_SPACE``."""
    name = unicodedata.name(character).lower()
    return f"holds a {name} (U+{ord(character):04X}), as text copied from a web page may. Retype it with plain spaces."
