"""Name resolution, TLS, and the one door through which every upstream socket opens."""
