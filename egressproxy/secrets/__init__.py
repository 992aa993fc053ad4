"""Find credentials, redact them from the trace, and hold the ones that the proxy injects."""
