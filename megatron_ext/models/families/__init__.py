"""One file for each family of transformers models. CONTRIBUTING.md says how to add one."""
