"""Notes and losses: universal."""

NOTES: dict[str, str] = {}
LOSSES: dict[str, tuple[str, str]] = {}
