"""`densecl bench`: every chosen network, method and seed on one scenario."""

from .command import bench
from .options import Options

__all__ = ["Options", "bench"]
