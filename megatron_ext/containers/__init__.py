"""File containers: torch archives, safetensors and the pickles inside. Knows nothing of models or ZeRO."""
