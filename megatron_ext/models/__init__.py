"""One file for each model family, and the rules by which tensors split. Knows nothing of files."""
