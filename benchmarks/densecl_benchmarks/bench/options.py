"""What `densecl bench` is asked to do."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    """The options of `densecl bench`. `recipe` replaces keys of the scenario's [training]."""

    data: Path
    out: Path = Path("densecl-bench")
    architectures: Sequence[str] = ("deeplabv3plus",)
    methods: Sequence[str] = ()
    rates: Sequence[float] = ()
    seeds: Sequence[int] = (0,)
    orders: Sequence[str] = ()
    thesis: bool = False
    recipe: dict[str, object] = dataclasses.field(default_factory=dict)
    weights: Path | None = None
    pretrained: bool = True
    holdout: bool = False
    forward_transfer: bool = True
    device: str | None = None
