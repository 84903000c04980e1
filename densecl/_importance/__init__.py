"""Passes over old data, per-weight state, and the merged quadratic penalty."""
