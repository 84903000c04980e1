"""From a task's files to batches. `loading` reads the files, and needs the `bench` extra."""

from .samples import Samples, TaskData

__all__ = ["Samples", "TaskData"]
