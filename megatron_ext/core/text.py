"""The one place where a file that people may have edited becomes text."""

import json


def decoded(raw: bytes) -> str:
    """UTF-8, with a byte order mark or without, or UTF-16. Stray bytes are kept as they are in a file's name."""
    return raw.decode(json.detect_encoding(raw), "surrogateescape")
