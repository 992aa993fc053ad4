"""Coding agents: their hook formats, their settings, and which tool call a connection belongs to."""
