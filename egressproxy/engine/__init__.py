"""The running proxy: its listener, tunnels, policy reloads and workers."""
