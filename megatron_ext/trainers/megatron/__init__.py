"""The names and arguments of Megatron's descendants: both Megatron-DeepSpeed forks, and GPT-NeoX."""
