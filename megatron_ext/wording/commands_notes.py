"""Notes and losses: commands."""

NOTES: dict[str, str] = {}
LOSSES: dict[str, tuple[str, str]] = {}
