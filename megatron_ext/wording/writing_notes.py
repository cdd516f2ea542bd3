"""Notes and losses: writing."""

NOTES: dict[str, str] = {}
LOSSES: dict[str, tuple[str, str]] = {}
