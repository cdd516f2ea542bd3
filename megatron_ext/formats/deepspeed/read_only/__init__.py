"""What `verify`, `inspect` and `diff` need to know about DeepSpeed's saves."""
