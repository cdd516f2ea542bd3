"""What diff compares: names, tensors, padding rows, run state and side files."""
