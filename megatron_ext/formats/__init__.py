"""Checkpoint formats: where a trainer puts each piece, and its run state."""
