"""What NVIDIA's Megatron-Core saves and loads. docs/formats.md describes the files."""
