"""All access to files: listing, reading ranges, and publishing a result. Knows nothing of what the bytes mean."""
