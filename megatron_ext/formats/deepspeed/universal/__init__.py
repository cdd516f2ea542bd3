"""DeepSpeed's universal checkpoint: one folder of whole tensors."""
