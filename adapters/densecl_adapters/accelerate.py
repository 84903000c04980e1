"""Accelerate's loaders."""

import densecl


@densecl.hookimpl
def densecl_is_split_loader(loader: object) -> bool | None:
    return type(loader).__module__.startswith("accelerate.") or None
