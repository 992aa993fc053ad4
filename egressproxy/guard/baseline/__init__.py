"""A signed record of the settings that carry authority, and the way back to it."""
