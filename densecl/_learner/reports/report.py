"""What protection is doing to a network: `cl.report()`."""

import collections
import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError
from densecl._common.files import Location
from densecl._common.inputs import Inputs
from densecl._common.tensors import corner, widened
from densecl._distributed.shards import whole
from densecl._heads.losses import Criterion
from densecl._importance.state import Named
from densecl._isolation.side_effects import evaluating
from densecl._learner.regularizers import Regularizers
from densecl._learner.step.objective import penalty_terms, supervised_term
from densecl._teacher.teacher import Teacher
from densecl.extend.forward import Forward

if TYPE_CHECKING:
    from matplotlib.figure import Figure

MOST_LAYERS = 32


@dataclass(frozen=True, repr=False)
class Report:
    """What `cl.report()` returns. Print it for the tables.

    Attributes:
        gradient: For each term, the length of its gradient over the sum of all terms' lengths.
        drift: For each layer, ‖θ − θ at the last `consolidate`‖ over the length of the latter.
        importance: For each weight penalty and layer, that layer's share of the whole importance.
    """

    gradient: dict[str, float]
    drift: dict[str, float]
    importance: dict[str, dict[str, float]]

    def _columns(self) -> dict[str, dict[str, float]]:
        return {"drift": self.drift} | {f"{name} importance": each for name, each in self.importance.items()}

    def __repr__(self) -> str:
        return "\n\n".join([_table("term", {"share of the gradient": self.gradient}), _table("layer", self._columns())])

    def plot(self, path: Location | None = None) -> Figure:
        """Draw the tables as bars.

        Args:
            path: A file to write the picture to.

        Returns:
            The matplotlib figure.

        Raises:
            DenseCLError: If the file cannot be written.

        Example:
            >>> figure = cl.report((images, masks)).plot("report.png")
        """
        from matplotlib.figure import Figure
        from matplotlib.ticker import PercentFormatter

        panels = {"share of the gradient": self.gradient} | self._columns()
        figure = Figure(figsize=(4.5 * len(panels), 1.5 + 0.22 * max(map(len, panels.values()))), layout="constrained")
        for axes, (title, values) in zip(figure.subplots(1, len(panels)), panels.items(), strict=True):
            axes.barh(range(len(values)), list(values.values()))
            axes.set_yticks(range(len(values)), list(values), fontsize=8, parse_math=False)
            axes.set_title(title, parse_math=False)
            axes.xaxis.set_major_formatter(PercentFormatter(1))
            axes.locator_params("x", nbins=4)
            axes.invert_yaxis()
        try:
            if path is not None:
                figure.savefig(path)
        except (OSError, ValueError) as error:
            raise DenseCLError(f"Could not write {path}: {error}") from error
        return figure


def _table(corner_label: str, columns: Mapping[str, Mapping[str, float]]) -> str:
    names = list(dict.fromkeys(name for values in columns.values() for name in values))
    width = max(map(len, [corner_label, *names]))
    widths = {title: max(len(title), 8) + 2 for title in columns}
    lines = [corner_label.ljust(width) + "".join(map(str.rjust, widths, widths.values(), strict=False))]
    for name in names:
        cells = (f"{values[name]:.2%}" if name in values else "" for values in columns.values())
        lines.append(name.ljust(width) + "".join(map(str.rjust, cells, widths.values(), strict=False)))
    return "\n".join(lines)


def make_report(
    network: Network,
    regularizers: Regularizers,
    teacher: Teacher | None,
    inputs: Inputs,
    targets: dict[str, Tensor],
    criterion: Criterion | None,
    factors: tuple[float, float],
) -> Report:
    """`factors` are those of the supervised loss and of the penalty."""
    drift, importance = _by_layer(network, regularizers, teacher)
    if network.sharded:  # FSDP gives no gradient but that of the whole loss
        return Report({}, drift, importance)
    forward, lengths = Forward(network, teacher), {}
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        regularizers.all_or_nothing(keep=False),
        evaluating(network.root),
        network.hooks.unnoticed(),
    ):
        for module in network.root.modules():  # `evaluating` puts the flags back
            module.training = True
        call = inputs.map(Tensor.clone)
        network.model(*call.args, **call.kwargs)
        for head, target in targets.items():
            loss = supervised_term(regularizers, forward, network.head(head), target, criterion)
            lengths["supervised"] = factors[0] * _length(loss, network.parameters)
        for name, term in penalty_terms(network, regularizers, forward).items():
            lengths[name] = factors[1] * _length(term, network.parameters)
    return Report(_shares(lengths), drift, importance)


def _by_layer(
    network: Network, regularizers: Regularizers, teacher: Teacher | None
) -> tuple[dict[str, float], dict[str, dict[str, float]]]:
    parameters = network.parameters
    penalties: dict[str, Any] = {name: each for name, each in regularizers.items() if hasattr(type(each), "anchor")}
    before: dict[str, Tensor] = {}
    for penalty in penalties.values():
        before |= penalty.anchor
    before |= teacher.network.parameters if teacher else {}
    layer_of = _layers(parameters)

    def by_layer(values: Iterable[tuple[str, Tensor]]) -> dict[str, float]:
        sums: dict[str, float] = collections.defaultdict(float)
        for name, each in values:
            sums[layer_of[name]] += float(widened(each).sum())
        return sums

    with torch.no_grad():
        held = [name for name in parameters if name in before]
        sizes = by_layer((name, widened(whole(before[name])).square()) for name in held)
        moves = by_layer((name, _offset(parameters[name], before[name]).square()) for name in held)
        importance = {
            method: _shares(by_layer((name, whole(values[name])) for name in parameters if name in values))
            for method, values in ((method, each.importance) for method, each in penalties.items())
        }
    drift = {layer: math.sqrt(moves[layer] / size) for layer, size in sizes.items() if size}
    return drift, importance


def _offset(weight: Tensor, before: Tensor) -> Tensor:
    return widened(whole(weight))[corner(before)] - whole(before).to(weight.device)


def _length(term: Tensor, parameters: Named) -> float:
    trained = [weight for weight in parameters.values() if weight.requires_grad]
    if not (term.requires_grad and trained):
        return 0.0
    slopes = torch.autograd.grad(term, trained, retain_graph=True, allow_unused=True)
    return math.sqrt(sum(float(widened(each.to_dense()).square().sum()) for each in slopes if each is not None))


def _shares(values: Mapping[str, float]) -> dict[str, float]:
    total = sum(values.values()) or 1
    return {name: value / total for name, value in values.items()}


def _layers(parameters: Named) -> dict[str, str]:
    """Each parameter's module, cut to the greatest depth that leaves a readable number of them."""
    paths = {name: name.split(".")[:-1] for name in parameters}
    for depth in range(max(map(len, paths.values())), 1, -1):
        layers = {name: ".".join(path[:depth]) for name, path in paths.items()}
        if len(set(layers.values())) <= MOST_LAYERS or depth == 2:
            return layers
    return {name: path[0] for name, path in paths.items()}
