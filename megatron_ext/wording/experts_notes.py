"""Notes and losses: experts, and the names of a stage 0 optimizer's entries."""

NOTES: dict[str, str] = {}

LOSSES: dict[str, tuple[str, str]] = {}
