"""Notes and losses: models."""

NOTES: dict[str, str] = {}
LOSSES: dict[str, tuple[str, str]] = {}
