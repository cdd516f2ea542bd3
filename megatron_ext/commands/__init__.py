"""The operations behind the Python API and the command line."""
