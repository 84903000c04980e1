"""The old network, and its recorded responses."""
