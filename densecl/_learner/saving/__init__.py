"""Checkpoints, and plain models for serving."""
