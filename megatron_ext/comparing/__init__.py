"""Holds a checkpoint against another, for `diff` (start at checkpoints.py), or against itself, for `verify`."""
