"""Undoing an edit of the network that fails."""

import contextlib
from collections.abc import Iterator

from densecl._capture.network import Network
from densecl._compat import own_buffers, own_parameters


@contextlib.contextmanager
def undone_on_failure(network: Network) -> Iterator[None]:
    """Give the network its heads, its settings and its very parameters back if the block fails."""
    heads, added, bands = dict(network.heads), dict(network.added), network.hooks.bands
    tables = [
        table for each in network.root.modules() for table in (vars(each), own_parameters(each), own_buffers(each))
    ]
    before = [dict(table) for table in tables]
    try:
        yield
    except BaseException:
        for table, contents in zip(tables, before, strict=True):
            table.update(contents)
        network.added.clear()
        network.added.update(added)
        network.heads.clear()
        network.heads.update(heads)
        network.hooks.bands = bands
        network.hooks.refresh()
        raise
