"""From a task's files to batches."""

from .samples import Samples, TaskData, load

__all__ = ["Samples", "TaskData", "load"]
