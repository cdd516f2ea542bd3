"""Optimizer state as DeepSpeed flattens and partitions it, stages 0 to 3."""
