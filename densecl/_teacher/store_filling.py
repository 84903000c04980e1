"""Filling a store with the teacher's responses."""

import functools
import weakref
from pathlib import Path

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.files import Location
from densecl._common.inputs import Inputs
from densecl._common.progress import progress
from densecl._importance.batches import Batches
from densecl._isolation.randomness import private_randomness
from densecl._teacher.store import Responses
from densecl._teacher.teacher import Teacher

MEMORY_LIMIT = 8 * 2**30


def record_responses(student: Network, teacher: Teacher, batches: Batches | None, path: Location | None) -> Responses:
    """Extend the teacher's store, or open the one at `path`. Images that it has already are skipped."""
    store = teacher.responses
    if store is None or (path is not None and Path(path).expanduser().resolve() != store.path):
        store = Responses(teacher.fingerprint, teacher.names, path)
    store.check = functools.partial(_verify, weakref.ref(teacher), weakref.ref(student))
    if batches is None:
        if not store:
            raise DenseCLError(f"There are no recorded responses in {path or 'memory'}. Pass batches to record.")
        return store
    total, seen, size = batches.total(), 0, store.nbytes
    with private_randomness(), progress("Recording responses", total) as advance:
        for inputs, _ in batches.read():
            keys = teacher.keys(inputs)
            if keys is None:
                raise DenseCLError("Responses can be recorded only for inputs made of tensors, numbers and strings.")
            teacher.verify(student, inputs, store)
            if new := [row for row, key in enumerate(keys) if key not in store]:
                scores = teacher.run(student, inputs.rows(new), {}).scores
                for position, row in enumerate(new):
                    store.add(keys[row], {head: values[position] for head, values in scores.items()})
            seen += inputs.count
            expected = size + (store.nbytes - size) * max(total or 0, seen) / seen
            if store.path is None and expected > MEMORY_LIMIT:
                raise DenseCLError(
                    f"These responses would take {expected / 2**30:.1f} GiB, and the limit in memory is "
                    f"{MEMORY_LIMIT / 2**30:.0f} GiB. Store them on disk: cl.record(batches, path=folder)."
                )
            advance(inputs.count)
    store.flush()
    teacher.free_shortcuts()
    return store


def _verify(teachers: weakref.ref[Teacher], students: weakref.ref[Network], inputs: Inputs, store: Responses) -> None:
    teacher, student = teachers(), students()
    if teacher and student:
        teacher.verify(student, inputs, store)
