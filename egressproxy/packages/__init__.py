"""The package gate: which requests are installs, what a package would run, and whether it may pass."""
