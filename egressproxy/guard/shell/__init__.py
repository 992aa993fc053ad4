"""Reads a shell command, without running it, and says what it would do."""
