"""What a head's channels mean: its loss, divergence, label sampling and metrics."""
