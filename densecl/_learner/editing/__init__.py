"""Adding heads, classes and input bands."""
