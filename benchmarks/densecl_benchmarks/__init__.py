"""Data, metrics, the demo, speed measurements and the command line."""
