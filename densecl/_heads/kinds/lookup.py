"""Head kinds by name: the core's, and those of plugins."""

from typing import Any

from densecl._heads.kinds.base import HeadKind
from densecl._heads.kinds.classes import Classification, Multilabel, Segmentation
from densecl._heads.kinds.regression import Regression
from densecl._plugins.registry import registry

CORE_KINDS: dict[str, Any] = {each.name: each for each in (Segmentation, Multilabel, Regression, Classification)}


def head_kind(name: str) -> HeadKind:
    known = isinstance(name, str) and name in CORE_KINDS
    kind: HeadKind = (CORE_KINDS[name] if known else registry().find("head kind", name, CORE_KINDS))()
    return kind
