"""Bounds on what a checkpoint may ask of us. All are far above real use; docs/safety.md lists them."""

PICKLE_BYTES = 256 << 20
PICKLE_OPERATIONS = 5_000_000
NESTING = 100  # levels of objects inside each other
TENSORS_PER_FILE = 200_000
DIMENSIONS = 16  # of one tensor
ELEMENTS = 1 << 40  # of one tensor
HEADER_BYTES = 64 << 20  # of a safetensors header, a config, or any other file that is read whole
RANKS = 65_536
LAYERS = 10_000
PATTERN_SECONDS = 1.0  # for one regular expression on one name
TRAINER_STATE_BYTES = 2 << 30  # it holds the run's whole log
