"""The device, and the processes that torchrun starts. Alone, a process is the first rank."""

import contextlib
import datetime
import os
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

from densecl import DenseCLError
from densecl.extend import gathered, place

PATIENCE = datetime.timedelta(hours=12)  # the others wait while the first rank reads the files


def chosen_device(name: str | None) -> torch.device:
    try:
        device = torch.device(name or torch.accelerator.current_accelerator(check_available=True) or "cpu")
        if device.type != "cpu" and "LOCAL_RANK" in os.environ:
            device = torch.device(device.type, int(os.environ["LOCAL_RANK"]))
            torch.accelerator.set_device_index(device)
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise DenseCLError(f"Cannot use the device {name!r}: {error}") from error


@contextlib.contextmanager
def joined(device: torch.device) -> Iterator[None]:
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        yield
        return
    dist.init_process_group(dist.get_default_backend_for_device(device), timeout=PATIENCE)
    try:
        yield
    finally:
        dist.destroy_process_group()


def is_first() -> bool:
    return place()[0] == 0


def on_first[Result](work: Callable[[], Result]) -> Result:
    """Every rank waits for the first one's result, or gets its error."""
    if place()[1] == 1:
        return work()
    try:
        outcome: Result | DenseCLError | None = work() if is_first() else None
    except DenseCLError as error:
        outcome = DenseCLError(str(error))
    if isinstance(outcome := gathered(outcome)[0], DenseCLError):
        raise outcome
    return outcome  # type: ignore[return-value]


def say(line: str) -> None:
    if is_first():
        print(line.encode(errors="replace").decode(), flush=True)  # a file's name may be no valid text
