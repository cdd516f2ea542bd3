"""From target files to windows of logical tensors. Does no I/O."""
