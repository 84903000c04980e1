"""`densecl update`: a trained model and a folder of new images in, an updated model and a report out."""

from .command import update
from .options import Options

__all__ = ["Options", "update"]
