"""Notes and losses: saves whose files are not laid out in the usual way."""

NOTES: dict[str, str] = {}

LOSSES: dict[str, tuple[str, str]] = {}
