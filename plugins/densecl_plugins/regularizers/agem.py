"""Averaged GEM (Chaudhry, Ranzato, Rohrbach and Elhoseiny)."""

from .examples import Example
from .gem import GEM


class AGEM(GEM):
    """GEM with one constraint for all old tasks: where ⟨g, r⟩ < 0, g becomes g − r · ⟨g, r⟩ / ⟨r, r⟩."""

    def __init__(self, capacity: int = 128, batch: int = 8) -> None:
        super().__init__(capacity, batch, margin=0.0)

    def batches(self) -> list[list[Example]]:
        return [self.memory.draw(self.network, self.batch)]
