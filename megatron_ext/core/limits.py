"""Bounds on what a checkpoint may ask of us. All are far above real use; docs/safety.md lists them."""

PICKLE_BYTES = 2 << 30  # an array in it takes up to twice its size
PICKLE_OPERATIONS = 50_000_000  # a tensor takes about 40, and a number 1
INDEX_OPERATIONS = 1_000_000_000  # of a distributed checkpoint's index, in which a chunk takes about 80
CHUNK_GRID_CELLS = 1 << 26  # into which the edges of one tensor's chunks cut it
# The memory of the lists, dicts and other objects that a pickle makes. A small pickle may make fewer.
OBJECT_BYTES = 4 << 30
OBJECT_BYTES_OF_ANY_PICKLE = 128 << 20
OBJECT_BYTES_PER_PICKLE_BYTE = 40
NESTING = 100  # levels of objects inside each other
TENSORS_PER_FILE = 1_000_000  # at stage 0 one file has each parameter four times
STATE_DICT_ENTRIES = 500_000
ZIP_DIRECTORY_BYTES = 256 << 20
DIMENSIONS = 16  # of one tensor
ELEMENTS = 1 << 40  # of one tensor
HEADER_BYTES = 128 << 20  # of a safetensors header, a config, or any other file that is read whole
RANKS = 65_536
LAYERS = 10_000
PATTERN_SECONDS = 1.0  # for one regular expression on one name
TRAINER_STATE_BYTES = 2 << 30  # it holds the run's whole log
EXPERTS = 1 << 18  # in all layers together
STACKED_PIECES = 1 << 22  # of one key's chunks, counted once for each layer or expert in them
