"""Layers that a new head has for itself."""
