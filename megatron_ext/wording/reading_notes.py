"""Notes and losses: reading."""

NOTES: dict[str, str] = {}
LOSSES: dict[str, tuple[str, str]] = {}
