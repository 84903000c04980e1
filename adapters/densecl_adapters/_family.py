"""Recognising a library's classes without importing the library."""

from torch import nn


def derives_from(module: nn.Module, package: str, *names: str) -> bool:
    """Whether the class of `module` or a base of it is from `package` and, if names are given, has one."""
    return any(
        f"{base.__module__}.".startswith(f"{package}.") and (not names or base.__name__ in names)
        for base in type(module).__mro__
    )
