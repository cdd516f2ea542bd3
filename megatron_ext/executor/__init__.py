"""Runs a plan: buffers, threads, ranks, journal and checksums. Knows nothing of models."""
