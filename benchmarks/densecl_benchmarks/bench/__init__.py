"""`densecl bench`: every chosen network, method and seed on one scenario."""

from .command import Options, bench

__all__ = ["Options", "bench"]
