"""The sentences for notes, losses, problems and differences. All other code passes them around as data."""
