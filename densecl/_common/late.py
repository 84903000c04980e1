"""Passing values between the host and an accelerator without making either wait."""

from typing import Any

import torch
from torch import Tensor


class Late:
    """Reads a small value of each step in the next one, by when the accelerator has long worked it out."""

    def __init__(self) -> None:
        self._value: Tensor | None = None
        self._arrival: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Late, ()

    def swap(self, value: Tensor) -> Any:
        """The value that was given last time as a Python number, or None the first time."""
        earlier = None
        if self._value is not None:
            if self._arrival:
                self._arrival.synchronize()
            earlier = self._value.item()
        self._value = value.detach().to("cpu", non_blocking=True)
        on_host = value.device.type == "cpu"
        self._arrival = None if on_host else torch.accelerator.current_stream(value.device).record_event()
        return earlier


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """`tensor` on `device`. A plain copy to a GPU would first wait for all the work that is queued there."""
    if device.type != "cuda" or not tensor.is_cpu:
        return tensor.to(device)
    return torch.empty_like(tensor, pin_memory=True).copy_(tensor).to(device, non_blocking=True)
