"""Reads the few variables that are needed without the library, as the library reads its own."""

import os


def setting(name: str) -> str:
    """Returns the value without the white space around it or one pair of quotes; "" if unset."""
    text = os.environ.get(name, "").strip()
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        return text[1:-1].strip()
    return text
