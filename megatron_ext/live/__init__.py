"""Helpers for a running DeepSpeed job: the only code that imports torch. Use them through megatron_ext.training."""
