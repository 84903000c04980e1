"""The forward hooks on the user's model, and what they capture of one pass."""
