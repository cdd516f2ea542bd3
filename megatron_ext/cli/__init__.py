"""The command line: arguments, progress and messages."""
