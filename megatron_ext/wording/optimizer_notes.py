"""Notes and losses: optimizer state that is not one plain value for each element."""

NOTES: dict[str, str] = {}

LOSSES: dict[str, tuple[str, str]] = {}
