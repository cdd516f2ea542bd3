"""What DeepSpeed's engine saves, and its universal checkpoints."""
