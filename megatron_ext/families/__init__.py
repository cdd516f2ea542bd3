"""Model families: one table each of names, split rules and layer order. Knows nothing of files."""
