"""Keeping a database's password out of messages and saved commands."""

import re


def without_password(text: str) -> str:
    """``text`` with the password hidden, if ``text`` is a database URL or ends in one."""
    # A user's name and a password may each hold an @, and a URL may have lost a slash.
    text = re.sub(r"(?i)([?&]\w*password=)[^&]*", r"\1***", text)
    return re.sub(r"((?:://|(?i:postgres)[\w+]*:/?)(?!/)[^:/]*):.*@", r"\1:***@", text)
