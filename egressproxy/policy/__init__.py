"""The policy: reading it, and deciding by it. Deciding does no I/O."""
