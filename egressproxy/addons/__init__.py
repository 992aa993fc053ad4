"""mitmproxy addons: a flow comes in, and the pipeline's decision is applied to it."""
