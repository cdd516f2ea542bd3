"""Notes and losses: running a plan."""

NOTES: dict[str, str] = {
    "too-little-space": "{needed} must be written, but {folder} has {free} free.",
}
LOSSES: dict[str, tuple[str, str]] = {}
