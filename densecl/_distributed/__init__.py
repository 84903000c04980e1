"""Ranks and shards. In a single process, each function here does nothing."""
