"""The folders that Trainer, Accelerate and Lightning put around a save."""
