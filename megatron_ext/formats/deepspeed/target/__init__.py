"""Fits a checkpoint to the topology, ZeRO stage and release of the job that will load it."""
