"""Experience replay."""

from torch import Tensor

import densecl

from .memory import Memory


class Replay(densecl.Regularizer):
    """Keeps some old images with their labels, and adds the supervised loss of a few of them to every step.

    Args:
        capacity: The most images to keep, over all tasks.
        batch: The images to replay in a step.
    """

    needs_batches = rests = True

    def __init__(self, strength: float = 1.0, capacity: int = 128, batch: int = 8) -> None:
        super().__init__(strength)
        densecl.check_number("batch", batch, 1, whole=True)
        self.capacity, self.batch = capacity, batch
        self.memory = Memory(capacity)

    def task_end(self, task: densecl.Task) -> None:
        self.memory.add_task(task)

    def penalty(self) -> Tensor | None:
        examples = self.memory.draw(self.network, self.batch)
        return self.strength * self.memory.loss(self.network, examples) if examples else None
