"""Changes to a logical checkpoint. Each is lazy: no tensor is read until a plan runs."""
