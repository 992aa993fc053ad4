"""Pre-flight checks on tool calls, entry control and the configuration baseline."""
