"""Following each head through one forward pass, to what the model predicts with it."""

import collections
import contextlib
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from densecl._capture.captured_pass import CapturedPass, Prediction
from densecl._common.errors import DenseCLError
from densecl._common.tensors import plain
from densecl._compat import version
from densecl._heads.info import HeadInfo, HeadLayout
from densecl._heads.outputs import all_outputs, channels_first, form_of, in_form, select_output
from densecl._heads.tracing.tail import (
    OUTPUT,
    SCORES,
    from_probabilities,
    is_geometric,
    is_pooled,
    logits_of,
    main_level,
    plain_mark,
    replayed,
)
from densecl._heads.tracing.tape import Step, Tape

Traced = tuple[Step | None, Tensor]


class RunningPass:
    """A forward pass that is running. The hooks tell it what each head gives, and `finish` completes it."""

    def __init__(self, captured: CapturedPass, heads: Mapping[str, HeadInfo], *, copies: bool) -> None:
        self.captured, self.tape = captured, Tape()
        self._heads = heads
        self._copies = copies  # the scores must outlive whatever the user does to the output
        self._calls: dict[str, list[Step]] = collections.defaultdict(list)
        self._early: dict[Step, Tensor] = {}

    def enter_head(self, arguments: list[Tensor]) -> None:
        """For a head that may hide a softmax."""
        for tensor in arguments:
            self.tape.mark(tensor, "a head's input")

    def see_scores(self, name: str, scores: Tensor) -> None:
        self._keep_early(name, scores, self.tape.mark(scores, SCORES, name))

    def see_level(self, key: str, scores: Tensor, *, last: bool) -> None:
        self.captured.outputs.scores[key] = channels_first(plain(scores), "last" if last else "first").clone()

    def see_output(self, name: str, returned: Any) -> None:
        head = self._heads[name]
        output = select_output(returned, name, head.module_output)
        if not isinstance(output, Tensor):
            raise DenseCLError(f"Head {name!r} returned {type(output).__name__}, not a tensor.")
        step = self.tape.mark(output, OUTPUT, name)
        self._calls[name].append(step)
        if not head.score_layer:
            self._keep_early(name, output if head.rules.continuous else logits_of(step, output), step)

    def _keep_early(self, name: str, scores: Tensor, mark: Step) -> None:
        """Scores from before the tail. They stand if that turns out to be neutral, and a teacher stops at them."""
        shaped = self._shaped(self._heads[name], scores)
        self.captured.outputs.scores[name] = self._early[mark] = shaped.clone() if self._copies else shaped

    def _shaped(self, head: HeadInfo, scores: Tensor) -> Tensor:
        scores = plain(scores)
        return channels_first(scores, form_of(scores, head, self.captured.inputs, last=head.layout.channels_last))

    def finish(self, returned: Any) -> None:
        own = {name: self._own(head, returned) for name, head in self._heads.items() if head.origin == "model"}
        hosts = {self._heads[name].path: (self._heads[name], traced) for name, traced in own.items() if traced}
        for name, head in self._heads.items():
            if traced := own[name] if name in own else self._added(head, *hosts.get(head.path, (head, None))):
                self._settle(head, *traced)

    def _own(self, head: HeadInfo, returned: Any) -> Traced | None:
        """The output of the model that descends from this head alone or, if there is none, the head's own."""
        if head.layout.predict and self._calls[head.name]:
            value = head.layout.predict(returned)
            return self.tape[value], value
        outputs, usual = [value for _, value in all_outputs(returned)], []
        with contextlib.suppress(DenseCLError):
            chosen = select_output(returned, head.name, head.output if head.found or not head.path else None)
            usual = [each for each in outputs if each is chosen]
        calls = self._calls[head.name]
        for value in usual + outputs if calls else ():
            step = self.tape[value]
            if step and step.heads == {head.name} and (head.found or not step.joined):
                return main_level(step, value, len(calls[0].shape))
        if usual and head.found:
            return None, usual[0]
        return (calls[-1], calls[-1].value) if calls else None

    def _added(self, head: HeadInfo, host: HeadInfo, hosts: Traced | None) -> Traced | None:
        """An added head takes its host's tail: a copy all of it, and any other only its crops, flips and means."""
        calls, tail = self._calls[head.name], hosts and hosts[0]
        if not calls:
            return None
        theirs, whole = self._calls[host.name], head.tail == "whole"
        if not tail or head.tail == "none" or len(calls[-1].shape) != len(theirs[-1].shape):
            return calls[-1], calls[-1].value
        outputs = {mark: own.value for mark, own in zip(theirs, calls, strict=True)}
        if not whole and is_geometric(tail):
            value = self._in_groups(head, host, tail, outputs)
        elif head.origin == "module":
            return calls[-1], calls[-1].value
        else:
            value = replayed(tail, outputs, head.name, whole=whole)
            value = value.unsqueeze(1) if value.ndim < len(calls[-1].shape) and not whole else value
        return self.tape[value], value

    def _in_groups(self, head: HeadInfo, host: HeadInfo, tail: Step, outputs: dict[Step, Tensor]) -> Tensor:
        """A tail may reshape for just its host's number of channels, so it gets that many at a time."""
        size, count = host.channels or 1, head.channels or 1
        axis = -1 if host.layout.channels_last else 1
        packed = host.layout if next(iter(outputs)).shape[axis] != size else HeadLayout()
        theirs, ours, parts = packed.class_rows(size), packed.class_rows(count), []
        for start in range(0, count, size):
            rows = torch.empty(theirs.numel(), dtype=torch.long, device="cpu")
            rows[theirs] = ours[torch.arange(start, start + size, device="cpu") % count]
            group = {mark: value.index_select(axis, rows.to(value.device)) for mark, value in outputs.items()}
            part = replayed(tail, group, head.name, whole=False)
            form = form_of(part, host, self.captured.inputs, last=host.channels_last)
            parts.append(channels_first(part, form))
        return in_form(torch.cat(parts, 1)[:, :count], "last" if form == "last" else "first")

    def _settle(self, head: HeadInfo, step: Step | None, value: Tensor) -> None:
        captured, classes = self.captured, not head.rules.continuous
        if head.layout.predict:
            logits = from_probabilities(value, independent=False)
        else:
            logits = logits_of(step, value) if step and classes else value
        logits, last = plain(logits), head.channels_last
        logits = channels_first(logits, form_of(logits, head, captured.inputs, last=last))
        head.check_channels(logits.shape[1])
        mark = plain_mark(step, classes=classes) if step else None
        early = self._early.get(mark) if mark else None
        captured.outputs.scores[head.name] = early if early is not None else logits.clone() if self._copies else logits
        captured.predictions[head.name] = Prediction(
            value,
            form_of(value, head, captured.inputs, last=last),
            logits,
            version(logits),
            early=early is not None,
            pooled=bool(head.layout.predict or (step and is_pooled(step))),
        )
