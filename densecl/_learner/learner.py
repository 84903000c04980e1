"""The object that users hold."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from types import EllipsisType, MappingProxyType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from densecl._capture.network import Network
from densecl._common.errors import DenseCLError, unknown
from densecl._common.files import Location, read_tensors
from densecl._common.inputs import Inputs
from densecl._distributed.shards import from_whole
from densecl._heads.capacity import Capacity
from densecl._heads.info import HeadInfo, is_exact
from densecl._heads.losses import Criterion
from densecl._heads.shrinking import Shrunk
from densecl._heads.surgery import Replacements
from densecl._importance.batches import Batches, Unpack
from densecl._importance.state import below
from densecl._isolation.hooks import eager
from densecl._learner.consolidate import end_task
from densecl._learner.editing.add_classes import follow_rows, grow
from densecl._learner.editing.add_head import add_checked_head
from densecl._learner.editing.add_input import add_input
from densecl._learner.editing.capacity import CapacityRequest
from densecl._learner.editing.keep import keep, old_weights
from densecl._learner.editing.remove import Parts, kept_classes, remove_classes, remove_head
from densecl._learner.editing.rollback import roll_back
from densecl._learner.editing.snapshot import Snapshot
from densecl._learner.editing.undo import undone_on_failure
from densecl._learner.regularizers import Regularizers, with_a_teacher
from densecl._learner.reports.report import Report, make_report
from densecl._learner.reports.summary import summarise
from densecl._learner.saving.checkpoint import (
    MANIFEST,
    PREFIX,
    ROLLBACK,
    learner_state,
    restore,
    without_wrappers,
    write_checkpoint,
)
from densecl._learner.saving.export import export_head
from densecl._learner.saving.manifest import Progress
from densecl._learner.saving.several import export_heads
from densecl._learner.step.guards import Guards
from densecl._learner.step.objective import penalty_terms, supervised_term, total_penalty
from densecl._learner.step.optimizers import Optimizers
from densecl._teacher.store import Responses
from densecl._teacher.store_filling import record_responses
from densecl._teacher.teacher import Teacher
from densecl.extend.forward import Forward


class Learner(nn.Module):
    """A model, its heads, and what protects its old tasks. `wrap` makes it.

    It is an `nn.Module`, so `parameters`, `to`, `train`, `state_dict` and `load_state_dict` work as usual.

    Attributes:
        model: Your model. If you gave `wrap` a compiled or distributed one, this is the module inside.
        added: What is no part of the model, by its head's name: added heads, and the capacity of new classes.
        regularizers: By name. A weight penalty's `importance` is keyed like `cl.named_parameters()`.
        terms: Each part of the last penalty by name, detached.
    """

    def __init__(
        self, network: Network, regularizers: Regularizers, entry: nn.Module, stated: dict[str, Any], *, trained: bool
    ) -> None:
        """`stated` has those of "norm" and "balance" that `wrap` was given."""
        super().__init__()
        self.model, self.added = network.model, network.added
        self.training = self.added.training = network.model.training
        self.regularizers = regularizers
        self.balance: float | None = stated.get("balance")
        self.terms: dict[str, Tensor] = {}
        self._stated, self._norm = stated, stated.get("norm", "frozen")
        self._network = network
        self._guards = Guards(network, regularizers, trained=trained)
        self._optimizers = Optimizers(network, regularizers, self._guards)
        self._teacher: Teacher | None = None
        self._past: Snapshot | None = None
        self._current = next(iter(network.heads)) if len(network.heads) == 1 else None
        self._started = False
        self._entry = (entry,)  # the model as it was given, perhaps compiled or in DDP. In a tuple, to be no submodule.
        self._labelled: tuple[Inputs | None, dict[str, Tensor], Criterion | None] = None, {}, None
        self._settled: frozenset[str] = frozenset()
        self._protect(None)

    @property
    def heads(self) -> Mapping[str, HeadInfo]:
        """Each head's `HeadInfo`, by name."""
        network = self._network
        if any(head.found and not head.surveyed for head in network.heads.values()) and not network.sharded:
            network.survey()
        return MappingProxyType(self._heads)

    @property
    def current(self) -> str:
        """The name of the head that was last added or grown, or of the only one."""
        return self._chosen(None, "loss").name

    def forward(self, *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        """Run the model, as `cl(images)`.

        Args:
            *args, **kwargs: The model's own arguments.

        Returns:
            Every head's prediction by name, enlarged to the input's size if it is smaller.

        Raises:
            DenseCLError: If no optimizer updates a new head, or a method that needs `attach` has not had it.

        Example:
            >>> cl(images)["main"].shape
            torch.Size([4, 3, 16, 16])
        """
        self._begin_step()
        self._entry[0](*args, **kwargs)
        return self._predictions()

    @eager
    def penalty(self, *, responses: Any = None, allow_background_shift: bool = False) -> Tensor:
        """The term to add to your own loss, for the last forward pass made in the caller's grad mode.

        Weight penalties need no forward pass.

        Args:
            responses: The last element of a batch from `WithResponses`, used in place of the teacher.
            allow_background_shift: Says that your own loss expects old classes to be labelled as background.

        Returns:
            The sum of the regularizers' terms. It is zero before the first `consolidate`.

        Raises:
            DenseCLError: If there has been no pass since the weights changed, or a head with a background has grown.

        Example:
            >>> loss = F.cross_entropy(cl(images)["main"], masks) + cl.penalty()
        """
        shifted = [name for name, head in self._network.heads.items() if head.background_shifted]
        if shifted and not allow_background_shift:
            raise DenseCLError(
                f"Head {shifted[0]!r} has grown and has a background class, so a plain cross-entropy would erase its "
                "old classes. Use cl.loss(target), or pass allow_background_shift=True if your loss allows for that."
            )
        self._begin_step()
        return self._penalty(Forward(self._network, self._teacher, responses))

    @eager
    def loss(
        self, target: Tensor, head: str | None = None, *, criterion: Criterion | None = None, responses: Any = None
    ) -> Tensor:
        """A head's supervised loss for the last forward pass, plus the penalty.

        Args:
            target: Class ids or values, as the head's kind takes them.
            head: Left out, it is the current one.
            criterion: Your own `f(logits, target)`, in place of the usual loss. On a grown head with a background, it
                sees logits in which the old classes count as background wherever the target does not name one.
            responses: As for `penalty`.

        Returns:
            The scalar to call `backward` on.

        Raises:
            DenseCLError: If the target has the wrong shape, or labels that the head cannot predict.

        Example:
            >>> outputs = cl(images)
            >>> cl.loss(masks).backward()
        """
        if not isinstance(target, Tensor):
            raise DenseCLError(f"The target must be a tensor, not {type(target).__name__}.")
        self._begin_step()
        info = self._network.see_target(self._chosen(head, "loss").name, target)
        forward = Forward(self._network, self._teacher, responses)
        supervised = supervised_term(self.regularizers, forward, info, target, criterion)
        own, others = self._shares()
        penalty = self._penalty(forward)
        if torch.is_grad_enabled():
            self._labelled = self._network.hooks.latest, {info.name: target}, criterion
        return own * supervised + others * penalty

    def consolidate(
        self,
        batches: Iterable[Any] | None = None,
        head: str | None = None,
        *,
        unpack: Unpack | None = None,
        teacher: nn.Module | None = None,
    ) -> None:
        """End a task, and protect it from now on. If this fails, nothing has changed.

        Args:
            batches: The task's data. The default regularizers do without it, but protect better with it. It may be
                tensors, (input, target, ...) tuples, or dicts whose keys are the model's argument
                names or usual ones such as "image" and "mask". They are moved to the model's device and float type.
            head: The task's head. It is needed when several have been wrapped, added or grown since their last task.
            unpack: Turns any other batch into (input, target). A tuple or dict input is spread over the arguments.
            teacher: Your own copy of the old network, to distil from. It is copied, and left as it is.

        Raises:
            DenseCLError: If a regularizer needs batches and there are none, or the head is new and was never trained.

        Example:
            >>> cl.consolidate(loader)
        """
        self._between_steps()
        old_model = teacher.model if isinstance(teacher, Learner) else teacher
        made = end_task(self._network, self.regularizers, self._ending(head).name, batches, unpack, old_model)
        self._started, self._teacher, self._past = False, made, None  # frees the last task's copies first
        self._past = Snapshot.take(self._network, self.regularizers, made, self._current)
        self._protect(made)

    def add_head(
        self,
        name: str,
        channels: int,
        kind: str | None = None,
        like: str | None = None,
        *,
        copy: bool = False,
        module: nn.Module | None = None,
        capacity: str | type[Capacity] | None = None,
        branch: bool = True,
        exact: bool | None = None,
        ignore_index: int | EllipsisType | None = ...,
        background: int | EllipsisType | None = ...,
    ) -> None:
        """Add a head for a new task, and make it the current one.

        It is shaped like the head `like` and is fed the same inputs, with new weights and no final activation.

        Args:
            name: Its key in `cl(x)`.
            channels: Its classes, or its values for each pixel.
            kind: As for `Head`. Left out, it is "segmentation", or that of `like` for a copy or beside a classifier.
            like: Needed if the model has several heads of its own.
            copy: Makes it an exact copy of `like`, with its weights, kind, `ignore_index` and `background`.
            module: A head of your own, which takes the same arguments as `like`.
            capacity: The name or class of a `Capacity`: layers of the head's own, which do most of its learning. Left
                out, the head gets an automatic one if that suits the model and there are regularizers.
            branch: False leaves the automatic capacity out.
            exact: True trains only the new head until its `consolidate`: the old heads' scores stay bit for bit, and no
                teacher or penalty runs. False lets it train the shared layers. Left out, it does so only if it has no
                capacity, and your own loss on an old head still trains them.
            ignore_index: As for `Head`. Left out, it is 255.
            background: As for `Head`. Left out, there is none.

        Raises:
            DenseCLError: If the name is taken, or no head like that one can be made in this model.

        Example:
            >>> cl.add_head("depth", 1, kind="regression")
            >>> list(cl(images))
            ['main', 'depth']
        """
        self._between_steps()
        network, settings = self._network, _given(ignore_index=ignore_index, background=background)
        request = CapacityRequest(capacity) if capacity or (branch and (self.regularizers or exact)) else None
        settings |= {"exact": exact or is_exact(network.heads.values()), "kind": kind, "like": like, "copy": copy}
        settings |= {"module": module, "detach": exact is None and bool(self.regularizers) and self._has_old_heads()}
        network.survey()
        add_checked_head(network, name, channels, request, settings)
        self._changed(name, {})

    def add_classes(
        self,
        head: str,
        count: int,
        *,
        labels: Sequence[str] | None = None,
        capacity: str | type[Capacity] | None = None,
        exact: bool | None = None,
        background: int | EllipsisType | None = ...,
        ignore_index: int | EllipsisType | None = ...,
    ) -> None:
        """Give a head more classes, and make it the current one.

        The old classes keep their ids, weights and protection, and their state in an attached optimizer.

        Args:
            head: Its name.
            count: The number of new classes.
            labels: Their names, for the model's `config`.
            capacity: The name or class of a `Capacity`, whose output is added to the new classes' scores. It is kept in
                `cl.added`, so the model alone is then no longer whole. Left out, there is one only with `exact=True`.
            exact: True trains only what is new until the next `consolidate`: the old classes' scores stay bit for bit,
                and no teacher or penalty runs. Left out, it is True if `capacity` is given.
            background: The class that stands for the old classes in the new masks, or None if they are labelled. Left
                out, it is the head's.
            ignore_index: The target value that does not count from now on. Left out, it is the head's.

        Raises:
            DenseCLError: If the model would fail or its old scores would change. Nothing has changed then.

        Example:
            >>> cl.add_classes("main", 2, background=0)
            >>> cl.heads["main"].channels
            5
        """
        network = self._network
        self._between_steps()
        info, settings = network.located(self._known(head)), _given(ignore_index=ignore_index, background=background)
        request, old_channels = CapacityRequest(capacity) if capacity or exact else None, info.channels
        exact = is_exact(network.heads.values()) or exact
        with self.regularizers.all_or_nothing(), undone_on_failure(network):
            replacements = grow(network, head, count, labels, settings, request, exact=exact)
            past = self._follow_growth(replacements)
            info = network.heads[head]
            self.regularizers.call("head_grown", head=info, module=network.module(head), old_channels=old_channels)
        if self._teacher and info.corrected:
            self._teacher.compare_outputs(head)
        self._past = past
        self._changed(head, replacements)

    def add_input(self, channels: int) -> None:
        """Widen the input by more bands, such as infrared or depth, after those that it has.

        They start with no effect. Input of an earlier width still works, and counts as zeros in them.

        Args:
            channels: The number of new bands.

        Raises:
            DenseCLError: If the layers that read the input cannot be found or widened. Nothing has changed then.

        Example:
            >>> cl.add_input(1)
            >>> outputs = cl(torch.randn(2, 4, 16, 16))
        """
        self._between_steps()
        network, head = self._network, self._current or next(iter(self._heads))
        network.survey()
        with self.regularizers.all_or_nothing(), undone_on_failure(network):
            replacements = add_input(network, head, channels)
            self._past = self._follow_growth(replacements)
        if self._teacher and (bands := network.hooks.bands):
            self._teacher.keep_bands(bands, bands.count - int(channels))
        self._changed(self._current, replacements)

    def remove_head(self, name: str) -> None:
        """Give up a head for good, with its layers, its protection and its remembered images.

        One of the model's own heads is no longer predicted or protected, but its layers stay in the model. What the
        head's task added to the shared layers' importance stays too, for as long as any old head is left.

        Args:
            name: The head.

        Raises:
            DenseCLError: If it is unknown or the only one. Nothing has changed then.

        Example:
            >>> cl.add_head("depth", 1, kind="regression")
            >>> cl.remove_head("depth")
            >>> list(cl.heads)
            ['main']
        """
        self._between_steps()
        before = list(self._network.parameters.values())
        *_, teacher, self._past = remove_head(self._parts(), self._known(name))
        if self._current == name:
            self._current = self._past.current if self._past else None
        self._shrunk(before, [], teacher)

    def remove_classes(self, head: str, ids: Iterable[int] | int) -> dict[int, int]:
        """Take classes from a head for good. The others keep their order, scores and protection, and close up.

        Args:
            head: Its name.
            ids: The classes to remove. In remembered images, their pixels no longer count.

        Returns:
            The new id of each class that remains, by its old one. Map your masks with it.

        Raises:
            DenseCLError: If an id is unknown or the background, too few classes would be left, or the model would fail
                or change the others' scores. Nothing has changed then.

        Example:
            >>> cl.remove_classes("main", [1])
            {0: 0, 2: 1}
        """
        self._between_steps()
        kept = kept_classes(self._network.located(self._known(head)), ids)
        before = list(self._network.parameters.values())
        (*_, teacher, self._past), cuts = remove_classes(self._parts(), head, kept)
        self._shrunk(before, [cuts], teacher)
        return {old: new for new, old in enumerate(kept)}

    def rollback(self) -> None:
        """Go back to the last `consolidate`: undo all training since, and `add_head`, `add_classes` and `add_input`.

        Weights and statistics come back bit for bit. An attached optimizer starts afresh, with its settings as they
        are. Heads and classes that were removed stay removed.

        Raises:
            DenseCLError: If no task has been consolidated. Nothing has changed then.

        Example:
            >>> cl.add_classes("main", 2, background=0)
            >>> cl.rollback()
            >>> cl.heads["main"].channels
            3
        """
        self._between_steps()
        if self._past is None:
            cause = "The checkpoint is from before rollback existed" if self._has_old_heads() else "No task has ended"
            raise DenseCLError(f"{cause}, so there is nothing to go back to. Call cl.consolidate first.")
        if all(head.removed for head in self._past.heads.values()):
            raise DenseCLError("Every head of the last consolidate has been removed, so rollback would leave none.")
        before = list(self._network.parameters.values())
        cuts = roll_back(self._network, self.regularizers, self._teacher, self._past)
        self._past = self._past.restored(self.regularizers)
        self._current, self._started = self._past.current, False
        self._shrunk(before, cuts, self._teacher)
        self._optimizers.start_afresh()

    def keep(
        self, share: float, loaders: Mapping[str, Iterable[Any]], *, unpack: Unpack | None = None
    ) -> dict[float, dict[str, float]]:
        """After training, give back as little of the new task as it takes to keep a share of the old scores.

        The protected weights move back along the straight line to where they were at the last `consolidate`.

        Args:
            share: Of each named head's score at that end of the line, from 0 to 1.
            loaders: Labelled batches for each old head, by its name. Use images that were not trained on.
            unpack: As for `consolidate`.

        Returns:
            Each head's main score at the points that were tried, from 0 (as trained) to 1 (all the way back). The
            weights are left at the first of them that is good enough.

        Raises:
            DenseCLError: If a head is not consolidated, or no regularizer holds the old weights.

        Example:
            >>> list(cl.keep(0.99, {"main": loader}))
            [0.0, 1.0]
        """
        self._between_steps()
        return keep(self._network, old_weights(self.regularizers, self._teacher), share, loaders, unpack)

    def attach(self, optimizer: Optimizer) -> None:
        """Run step-wise methods in an optimizer's steps, and keep it current as weights are added.

        Args:
            optimizer: It takes the place of any that was attached before.

        Raises:
            DenseCLError: If it is no torch optimizer, or has none of the learner's parameters.

        Example:
            >>> optimizer = torch.optim.AdamW(cl.parameters())
            >>> cl.attach(optimizer)
        """
        self._optimizers.attach(optimizer)

    def record(
        self, batches: Iterable[Any] | None = None, path: Location | None = None, *, unpack: Unpack | None = None
    ) -> Responses:
        """Store the teacher's responses to these inputs, so that training on them skips the teacher.

        Args:
            batches: The new task's data, as for `consolidate`. Left out, the store at `path` is only opened.
            path: A folder to keep the responses in. Left out, they stay in memory.
            unpack: As for `consolidate`.

        Returns:
            The store, which `WithResponses` takes.

        Raises:
            DenseCLError: If there is no teacher, the folder is another teacher's, or memory would pass 8 GiB.

        Example:
            >>> len(cl.record(loader))
            4
        """
        if self._teacher is None:
            raise DenseCLError(
                f"There is no teacher to record. Call consolidate first, with one of {with_a_teacher()}."
            )
        self._teacher.follow(self._network)
        data = None if batches is None else Batches(batches, self._network.model, unpack)
        self._teacher.responses = record_responses(self._network, self._teacher, data, path)
        return self._teacher.responses

    def save(self, path: Location) -> None:
        """Write the weights, the heads, the teacher and every regularizer's state to one file, all or nothing.

        Args:
            path: The safetensors file.

        Raises:
            NotFinite: If a weight is NaN or infinite. Any earlier file is left as it is.
            DenseCLError: If the file cannot be written.

        Example:
            >>> cl.save("learner.safetensors")
        """
        write_checkpoint(Path(path).expanduser(), self.state_dict(), self._network.parameters)

    def load(self, path: Location) -> None:
        """Read what `save` wrote. A fresh `wrap` of the original architecture can load it.

        Args:
            path: The file. Loading it runs no code.

        Raises:
            DenseCLError: If it is damaged, newer or of another architecture. The learner is then as it was.

        Example:
            >>> cl.save("learner.safetensors")
            >>> densecl.wrap(model).load("learner.safetensors")
        """
        state = without_wrappers(read_tensors(Path(path).expanduser()), self._network.parameters)
        self._restore(state, complete=True)
        root = self._network.root
        root.load_state_dict({name: from_whole(state[name], own) for name, own in root.state_dict().items()})

    def load_state_dict(self, state_dict: Mapping[str, Any], strict: bool = True, assign: bool = False) -> Any:
        """Also takes the state of a learner that was compiled or inside DistributedDataParallel."""
        return super().load_state_dict(without_wrappers(state_dict, self._network.parameters), strict, assign)

    def report(self, batch: Any = None, *, unpack: Unpack | None = None) -> Report:
        """Measure what protection is doing. It changes nothing.

        Args:
            batch: One batch of the current task. Left out, it is the last training batch, whose supervised loss is
                known only if it went through `cl.loss`.
            unpack: As for `consolidate`.

        Returns:
            Each term's share of the gradient, and drift and importance by layer.

        Raises:
            DenseCLError: If there is no batch, and has been no training pass.

        Example:
            >>> "supervised" in cl.report((images, masks)).gradient
            True
        """
        self._between_steps()
        network, (seen, targets, criterion) = self._network, self._labelled
        inputs = network.hooks.latest
        targets = targets if seen is inputs else {}
        if batch is not None:
            inputs, target = next(Batches([batch], network.model, unpack, self._current).read())
            targets = {} if target is None else {self.current: target}
        if inputs is None:
            raise DenseCLError("There has been no training pass to report on. Pass a batch: cl.report(batch).")
        return make_report(network, self.regularizers, self._teacher, inputs, targets, criterion, self._shares())

    def unwrap(self, head: str | Iterable[str] | None = None) -> nn.Module:
        """Make a plain model for serving, which needs no densecl.

        Args:
            head: The head to predict, or a list of heads. Left out, it is the current one.

        Returns:
            A copy in eval mode: of your own class where that can predict the head, and otherwise a `GraphModule`.
            For a list, a module that returns a dict as `cl(x)` does, and runs the shared layers once.

        Raises:
            DenseCLError: If no plain form of the model predicts what the learner does.

        Example:
            >>> cl.unwrap()(images).shape
            torch.Size([4, 3, 16, 16])
            >>> cl.add_head("depth", 1, kind="regression")
            >>> list(cl.unwrap(["main", "depth"])(images))
            ['main', 'depth']
        """
        self._between_steps()
        self._network.survey()
        if isinstance(head, str) or not isinstance(head, Iterable):
            return export_head(self._network, self._chosen(head, "unwrap"))
        if not (names := dict.fromkeys(map(self._known, head))):
            raise DenseCLError(f"unwrap was given an empty list. Name some of the heads {list(self.heads)}.")
        return export_heads(self._network, [self._network.heads[name] for name in names])

    def __repr__(self) -> str:
        return summarise(self._network, self.regularizers, self._teacher, self._current)

    @property
    def _heads(self) -> dict[str, HeadInfo]:
        heads = self._network.heads
        return {name: each for name, each in heads.items() if not each.removed} if self._gave_up_a_head() else heads

    def _gave_up_a_head(self) -> bool:
        return any(head.removed for head in self._network.heads.values())

    def _known(self, name: str) -> str:
        if not isinstance(name, str) or name not in self._heads:
            raise unknown("head", name, self._heads)
        return name

    def _parts(self) -> Parts:
        return Parts(self._network, self.regularizers, self._teacher, self._past)

    def _has_old_heads(self) -> bool:
        return any(head.consolidated for head in self._network.heads.values())

    def _chosen(self, head: str | None, action: str) -> HeadInfo:
        name = self._current if head is None else head
        if name is None:
            raise DenseCLError(f"Several heads qualify. Call {action} with head= one of {list(self.heads)}.")
        return self._network.head(self._known(name))

    def _ending(self, head: str | None) -> HeadInfo:
        pending = [name for name, info in self._network.heads.items() if info.pending]
        if head is None and len(pending) > 1:
            raise DenseCLError(f"Several heads qualify. Call consolidate with head= one of {pending}.")
        return self._chosen(pending[0] if head is None and pending else head, "consolidate")

    def _shares(self) -> tuple[float, float]:
        """The factors of the supervised loss and of the penalty."""
        return (1.0, 1.0) if self.balance is None else (1 - self.balance, self.balance)

    def _penalty(self, forward: Forward) -> Tensor:
        terms = penalty_terms(self._network, self.regularizers, forward)
        self.terms = {name: term.detach() for name, term in terms.items()}
        total = total_penalty(self._network, terms)
        self._guards.see_penalty(total)
        return total

    def _follow_growth(self, replacements: Replacements) -> Snapshot | None:
        past = self._past and self._past.before_growth(self._network, self.regularizers, replacements)
        follow_rows(self._network, self.regularizers, replacements)
        return past

    def _shrunk(self, before: list[nn.Parameter], cuts: list[dict[Tensor, Shrunk]], teacher: Teacher | None) -> None:
        """The network has lost heads, classes or bands. It had the parameters `before`."""
        if self._current is None and len(self._heads) == 1:
            [self._current] = self._heads
        self.terms, self._labelled, self._network.hooks.latest = {}, (None, {}, None), None
        self._optimizers.update({old: new for each in cuts for old, new in each.items()})
        self._optimizers.drop_missing(before)
        if self._network.sharded:
            self._move(lambda tensor: tensor)
        self._protect(teacher)

    def _changed(self, head: str | None, replacements: Replacements) -> None:
        self._current = head
        self.regularizers.choose_strengths(self._heads.values(), self._teacher)
        self._optimizers.update(replacements)
        self._guards.restart()
        self._fix_statistics()

    def _fix_statistics(self) -> None:
        hooks = self._network.hooks
        hooks.keeps_statistics = is_exact(hooks.heads.values()) or (self._norm == "frozen" and self._has_old_heads())
        hooks.refresh()

    def _follow_model(self, renamed: dict[str, str]) -> None:
        """The model's heads have been found, or some of its modules have been wrapped."""
        network = self._network
        if renamed:
            self.regularizers.rewrite_state(lambda name, values: (renamed.get(name, name), values))
        network.watch_layers(self.regularizers.layers(network))
        self.regularizers.choose_strengths(self._heads.values(), self._teacher)
        self._past = self._past and self._past.following(network, self._teacher, renamed)
        if teacher := self._teacher:
            teacher.channels = {name: size or network.heads[name].channels for name, size in teacher.channels.items()}

    def _between_steps(self) -> None:
        self._network.hooks.check_owner()
        if self._network.sharded:
            self.regularizers.check_shardable()
            self._network.settle()
        self._network.follow_model()

    def _protect(self, teacher: Teacher | None) -> None:
        network = self._network
        self._teacher = teacher
        self.regularizers.choose_strengths(self._heads.values(), self._teacher)
        self._guards.trained &= not self._gave_up_a_head()  # its task is no longer one to keep
        network.hooks.keeps_inputs = teacher is not None or any(each.task_free for each in self.regularizers.values())
        network.hooks.table.outer, network.listener = weakref.ref(self), weakref.WeakMethod(self._follow_model)
        self._fix_statistics()
        if teacher:
            teacher.watch(network)
        self._guards.restart()
        self._settled = frozenset(self._own_state())

    @eager
    def _begin_step(self) -> None:
        self._network.hooks.check_owner()
        if torch.is_grad_enabled():
            if self._network.hooks.last.get(True) is None:  # or the pass has seen to it
                self._network.follow_model()
            self._optimizers.check()
            if self._network.sharded:
                self.regularizers.check_shardable()
            if not self._started:
                self.regularizers.call("task_start")
                self._started = True

    @eager
    def _predictions(self) -> dict[str, Tensor]:
        captured = self._network.hooks.last_pass()
        if not captured.predictions:
            raise DenseCLError(f"The model's forward pass called none of the heads {list(self.heads)}.")
        predictions = {
            name: captured.tied(captured.prediction(name)) for name in self._heads if name in captured.predictions
        }
        if captured.parallel:
            captured.parallel.reach(predictions)
        return predictions

    def _restore(self, state: Mapping[str, Tensor], *, complete: bool) -> None:
        self._between_steps()
        restored = restore(self._network, self.regularizers, state, complete=complete)
        network, progress, settings = self._network, restored.manifest.progress, restored.manifest.settings
        self._current, self._started, network.steps = progress.current, progress.started, progress.steps
        network.checksum, self._past = progress.checksum, restored.past
        network.seed = network.seed if progress.seed is None else progress.seed
        settings = {"norm": self._norm, "balance": self.balance} | settings | self._stated
        self._norm, self.balance = settings["norm"], settings["balance"]
        self._optimizers.update(restored.replacements)
        if self._network.sharded:
            self._move(lambda tensor: tensor)
        self._protect(restored.teacher)

    def state_dict(self, *args: Any, **kwargs: Any) -> Any:
        """The weights, then the rest. What training adds comes last, because an EMA pairs the entries by position."""
        state, own = super().state_dict(*args, **kwargs), self._own_state()
        prefix = kwargs.get("prefix", args[1] if len(args) > 1 else "")
        for name in sorted(own, key=lambda name: (name not in self._settled, not name.startswith(ROLLBACK), name)):
            state[prefix + name] = own[name]
        return state

    def _own_state(self) -> dict[str, Tensor]:
        network = self._network
        progress = Progress(self._current, self._started, network.steps, network.seed, network.checksum)
        settings = {"norm": self._norm, "balance": self.balance}
        return learner_state(self._network, self.regularizers, self._teacher, self._past, progress, settings)

    def _load_from_state_dict(  # type: ignore[override]
        self, state_dict: dict[str, Tensor], prefix: str, metadata: Any, strict: bool, missing: list[str], *rest: Any
    ) -> None:
        if prefix + MANIFEST in state_dict:
            self._restore(below(prefix, state_dict), complete=False)
        else:
            missing.append(prefix + MANIFEST)
        weights = {name: value for name, value in state_dict.items() if not name.startswith(prefix + PREFIX)}
        super()._load_from_state_dict(weights, prefix, metadata, strict, missing, *rest)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Learner:
        super()._apply(fn, recurse)
        self._move(fn)
        return self

    def _move(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._network.hooks.last.clear()
        for regularizer in self.regularizers.values():
            regularizer.move(convert)
        if self._teacher:
            self._teacher.follow(self._network)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_entry": (self.model,), "_labelled": (None, {}, None)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"_past": None} | state)
        self._protect(self._teacher)
        self._settled = state["_settled"]


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not ...}
