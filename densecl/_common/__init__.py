"""Errors, files, and helpers for tensors and calls."""
