"""Bounds on what a checkpoint may ask of us. All are far above real use; docs/safety.md lists them."""

PICKLE_BYTES = 256 << 20
PICKLE_OPERATIONS = 5_000_000
NESTING = 100
TENSORS_PER_FILE = 200_000
DIMENSIONS = 16
ELEMENTS = 1 << 40
HEADER_BYTES = 64 << 20
RANKS = 65_536
LAYERS = 10_000
PATTERN_SECONDS = 1.0
TRAINER_STATE_BYTES = 2 << 30  # it holds the run's whole log
