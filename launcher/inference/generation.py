"""Answers and losses for rows of token ids. `chat`, `eval` and `generate` all come through here."""

import inspect
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch

from launcher import data
from launcher.inference.batching import MOST_TOKENS, Batcher, Ids
from launcher.inference.loading import load_for_inference
from launcher.inference.result import Result
from launcher.inference.sampling import Sampling
from launcher.model.config import context_length

# Rows are sorted by length within a window. The first are small, so that answers come early.
WINDOWS = (32, 128, 512)
MOST_LOGITS = 2**27
RESTART_COST = 64  # of one more call of generate(), in tokens


@dataclass
class Answer:
    prompt: Ids
    limit: int  # the most tokens that it may have; none if the prompt fills the context
    ids: Ids = field(default_factory=list)  # without the stop token
    finished: bool = False  # whether the model stopped by itself

    @property
    def is_open(self) -> bool:
        return not self.finished and len(self.ids) < self.limit


class Generator:
    def __init__(self, result: Result) -> None:
        self._result = result
        self._model = load_for_inference(result)
        self._batcher = Batcher(self._model)
        self.context = context_length(self._model.config) or sys.maxsize

    def begin(self, prompt: Ids, sampling: Sampling) -> Answer:
        return Answer(prompt, min(sampling.max_tokens, self.context - len(prompt)) if prompt else 0)

    def text(self, answer: Answer) -> str:
        return self._result.tokenizer.backend.decode(answer.ids, skip_special_tokens=False)

    def answers(
        self, prompts: Iterable[Ids], sampling: Sampling, on_end: Callable[[], None] = lambda: None
    ) -> Iterator[Answer]:
        """An answer for each prompt, in order. `on_end` is called as each ends, in any order."""
        waiting, sizes = iter(prompts), iter(WINDOWS)
        while window := [
            self.begin(prompt, sampling) for prompt in islice(waiting, next(sizes, WINDOWS[-1]))
        ]:
            with torch.inference_mode():
                self._batcher.share([answer.prompt[:-1] for answer in window if answer.is_open])
            while window:
                pending = [answer for answer in window if answer.is_open]
                rows = [answer.prompt + answer.ids for answer in pending]
                with torch.inference_mode():
                    batches = self._batcher.batches(rows, sampling.max_tokens)
                for batch in sorted(batches, key=min) or [[]]:
                    self.extend([pending[index] for index in batch], sampling, on_end=on_end)
                    while window and not window[0].is_open:
                        yield window.pop(0)

    @torch.inference_mode()
    def extend(
        self,
        answers: Sequence[Answer],
        sampling: Sampling,
        on_token: Callable[[int], None] = lambda token: None,
        on_end: Callable[[], None] = lambda: None,
    ) -> None:
        """Generate for one batch. Returns early if re-batching the open answers is cheaper."""
        if not answers:
            return
        rows, stop_ids = [answer.prompt + answer.ids for answer in answers], self._result.stop_ids
        longest = max(map(len, rows))
        steps = min(max(a.limit - len(a.ids) for a in answers), self.context - longest)
        shared = self._batcher.shared(len(rows), longest, steps)
        wasted, is_over = 0, False

        def after_step(ids: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
            nonlocal wasted, is_over
            for answer, token in zip(answers, ids[:, -1].tolist(), strict=True):
                if is_over or not answer.is_open:
                    wasted += 1
                    continue
                answer.finished = token in stop_ids
                if not answer.finished:
                    answer.ids.append(token)
                    on_token(token)
                if not answer.is_open:
                    on_end()
            # transformers computes every row until the last one ends. Once that has wasted as
            # many tokens as it takes to start the open rows again, they go into a later batch.
            again = [len(a.prompt) + len(a.ids) - shared for a in answers if a.is_open]
            is_over = is_over or not again or wasted > sum(again) + RESTART_COST
            return torch.full((len(answers),), is_over, device=ids.device)

        sampled = {"do_sample": True, "temperature": sampling.temperature}
        with self._batcher.inputs(rows, steps) as inputs:
            self._model.generate(
                **inputs,
                **(sampled if sampling.temperature else {"do_sample": False}),
                max_new_tokens=steps,
                eos_token_id=stop_ids or None,
                pad_token_id=next(iter(stop_ids), 0),
                stopping_criteria=[after_step],
            )

    @torch.inference_mode()
    def losses(
        self, sequences: Sequence[data.Sequence], on_end: Callable[[], None] = lambda: None
    ) -> list[float]:
        """Each sequence's cross-entropy, summed over its targets."""
        rows = [sequence.ids[:-1].tolist() for sequence in sequences]
        # The position before a target is the one that predicts it.
        places = [torch.tensor(sequence.targets[1:]).nonzero()[:, 0] for sequence in sequences]
        self._batcher.share([row[: int(own[0])] for row, own in zip(rows, places, strict=True)])
        model = getattr(self._model, "get_base_model", lambda: self._model)()
        can_trim = "logits_to_keep" in inspect.signature(model.forward).parameters
        most_tokens = min(MOST_TOKENS, MOST_LOGITS // model.get_input_embeddings().weight.shape[0])
        losses = [0.0] * len(rows)
        for batch in self._batcher.batches(rows, most_tokens=most_tokens):
            longest = max(len(rows[index]) for index in batch)
            kept = longest - min(int(places[index][0]) for index in batch)
            trim = {"logits_to_keep": kept} if can_trim else {}
            with self._batcher.inputs([rows[index] for index in batch]) as inputs:
                logits = self._model(**inputs, **trim, use_cache=False).logits
            for index, own in zip(batch, logits, strict=True):
                labels = torch.tensor(sequences[index].ids[1:]).long()[places[index]]
                picked = own[places[index] - longest].float()
                loss = torch.nn.functional.cross_entropy(
                    picked, labels.to(picked.device), reduction="sum"
                )
                losses[index] = loss.item()
                on_end()
        return losses
