"""The trace: its records, its hash chain, and the ways to read and export it."""
