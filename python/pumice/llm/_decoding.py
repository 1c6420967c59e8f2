"""The token loop: each step takes several texts one token further."""

import threading
import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from pumice._core import Error
from pumice._warn import warn
from pumice.llm._checkpoint import Checkpoint
from pumice.llm._device_sampling import NO_TOKEN, NOT_FINITE, DeviceSampler
from pumice.llm._edits import Edits
from pumice.llm._errors import failing_as
from pumice.llm._folder import SAMPLER
from pumice.llm._generation import Generation
from pumice.llm._sampling import NotFiniteError, NoTokenError
from pumice.llm._slots import Slots

# A long prompt is read in pieces, so that activations and masks do not grow with it, and so that
# other texts go on meanwhile.
_PREFILL_TOKENS = 512
_FAULTS = {NOT_FINITE: NotFiniteError, NO_TOKEN: NoTokenError}


class Decoding:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.path, self.layout = checkpoint.model_file(), checkpoint.folder.layout
        if checkpoint.kind == "encoder_decoder":
            # A decoder that was compiled first would take what the encoder writes for constants.
            self._encode = checkpoint.load(method="encode")
            self.model = self._encode.method("decode")
        else:
            self.model = checkpoint.load()
        if beams := checkpoint.settings.get("num_beams"):
            warn(f"{checkpoint.name} suggests a search with {beams} beams; pumice.llm follows one")
        self._sampler = None
        if self.model.device != "cpu":
            path = checkpoint.folder.path / SAMPLER
            self._sampler = DeviceSampler(path, checkpoint.vocabulary, checkpoint.options)
        self._slots = Slots(self.layout)
        self._lock = threading.Lock()
        self._needs_reset, self._weight_changes = False, 0

    def step(self, generations: Sequence[Generation]) -> list[str]:
        with self._lock:
            going = [*dict.fromkeys(g for g in generations if not g.stop_reason)]
            if len(going) > self.layout.slots:
                raise Error(
                    f"{len(going)} texts cannot go on together in {self.layout.slots} slots; "
                    "load the model with more"
                )
            pieces: dict[Generation, str] = {}
            try:
                self._reset_if_needed()
                self._slots.assign(going)
                for group in self._groups(going):
                    pieces |= self._advance(group)
            except BaseException:
                self._needs_reset = True
                reason = "this generation was cut short by an error or interrupt; start another"
                for generation in going:
                    generation._fail(Error(reason))
                raise
            return [pieces.pop(generation, "") for generation in generations]

    def _reset_if_needed(self) -> None:
        """A step that did not end well may have left NaN, which no mask hides. Texts that are
        under way are then read again."""
        changes = self.model._loaded.family.weight_changes
        if self._needs_reset or changes != self._weight_changes:
            self._slots.clear()
            self.model.reset()
            self._needs_reset, self._weight_changes = False, changes

    def _groups(self, going: list[Generation]) -> list[dict[Generation, list[int]]]:
        """What each call reads: the next token of all that have but one, then prompts in turn."""
        unread = {g: g._sequence[len(g._slot.tokens) :] for g in going}
        singles = {g: tokens for g, tokens in unread.items() if len(tokens) == 1}
        groups = [singles] if singles else []
        most = room = min(_PREFILL_TOKENS, self.layout.spare or _PREFILL_TOKENS)
        for generation, tokens in unread.items():
            if generation not in singles and room > 0:
                groups.append({generation: tokens[:most]})
                room -= len(tokens)
        return groups

    def _advance(self, group: dict[Generation, list[int]]) -> dict[Generation, str]:
        start, logits = time.perf_counter(), self._read(group)
        choices: dict[Generation, int | Error] = {}
        if all(len(g._slot.tokens) == len(g._sequence) for g in group):
            choices = self._choose([*group], logits)
        seconds, pieces = time.perf_counter() - start, {}
        for generation in group:
            generation._spend(seconds)
        for generation, choice in choices.items():
            if isinstance(choice, NotFiniteError):
                self._needs_reset = True
                if not generation._slot.is_inherited:  # Otherwise it is tried on a clean one.
                    generation._fail(choice)
            elif isinstance(choice, Error):
                generation._fail(choice)
            else:
                pieces[generation] = generation._add(choice)
        return pieces

    def _read(self, group: dict[Generation, list[int]]) -> Any:
        slots = [generation._slot for generation in group]
        if (source := next(iter(group))._request.source) != slots[0].source:
            self._encode(np.array([source], np.int64))
            slots[0].source = source
        tokens = np.array([*group.values()], np.int64)
        firsts = np.array([[len(slot.tokens)] for slot in slots], np.int64)
        positions = firsts + np.arange(tokens.shape[1])
        call = self.model.on_device if self._sampler else self.model
        if self.layout.slots > 1:
            logits = call(tokens, positions, np.array([slot.index for slot in slots], np.int64))
        else:
            logits = call(tokens, positions[0])
        for slot, own in zip(slots, group.values(), strict=True):
            slot.extend(own)
        return logits

    def _choose(self, group: list[Generation], logits: Any) -> dict[Generation, int | Error]:
        """What is wrong with one text ends that alone."""
        choices: dict[Generation, int | Error] = {}
        edits: dict[Generation, Edits | None] = dict.fromkeys(group)
        for generation in group:
            try:
                edits[generation] = generation._edits()
            except Error as error:
                choices[generation] = error
        samplers = [generation._request.sampler for generation in group]
        if self._sampler and not any(sampler.needs_host for sampler in samplers):
            tokens = self._sampler(logits, samplers, [*edits.values()])
            chosen = [_FAULTS[token]() if token < 0 else token for token in tokens]
            return dict(zip(group, chosen, strict=True)) | choices
        for generation, sampler, row in zip(group, samplers, np.asarray(logits), strict=True):
            try:
                with failing_as("apply the settings for generating"):
                    choices.setdefault(
                        generation, sampler(row[0], edits[generation], generation._sequence)
                    )
            except Error as error:
                choices[generation] = error
        return choices
