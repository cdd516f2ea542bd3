"""What PEFT adds to a model: the names of its tensors, its config, and how LoRA is merged."""
