"""Rows to examples: token ids with their targets, cut to length by whole turns."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from launcher.data.columns import Columns
from launcher.data.conversation import BadRow, Conversation, as_text, read_conversation
from launcher.data.formats.rows import Row, check_text
from launcher.data.limits import MAX_NESTING, MAX_ROW, nested_too_deeply, row_too_long
from launcher.data.tokens.encode import SLICE, Encoder, Passage, Tokens
from launcher.data.tokens.fidelity import FaithfulTurns
from launcher.data.tokens.markers import BREAK, any_of, find_markers
from launcher.data.tokens.turns import Turns
from launcher.errors import LaunchError
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import TemplateOverLimit, TemplateRejected

BATCH = 2**18  # characters that are encoded together
REMEDY = (
    "Set `tokenizer.chat_template=chatml`, which carries system prompts, tools and reasoning in "
    "any order, or name a .jinja file that does, or take that part out of the data."
)


@dataclass(slots=True)
class Example:
    """A row on its way to the cache. With no sequences at the end, it is skipped."""

    origin: str
    answer_count: int = 1
    passages: list[Passage] = field(default_factory=list)
    sequences: list[Tokens] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # a kind, and the details


class ExampleMaker:
    def __init__(self, tokenizer: Tokenizer, max_length: int, system: str | None = None):
        self._max_length, self._system = max_length, system
        self._eos = tokenizer.named_tokens.get("eos_token", "")
        try:
            self._turns = Turns(tokenizer)
        except TemplateRejected as error:
            raise LaunchError(f"tokenizer.chat_template: {error}. {REMEDY}") from None
        markers = find_markers(tokenizer, self._turns.sample)
        self._marker = re.compile(any_of(markers))
        self._encoder = Encoder(tokenizer, markers)
        self._tokenizer, self._faithful = tokenizer, FaithfulTurns(self._turns)

    @cached_property
    def _faithful_to_tools(self) -> FaithfulTurns:
        """Some models have a second template, which transformers takes when there are tools."""
        if "tool_use" in self._tokenizer.chat_templates:
            return FaithfulTurns(Turns(self._tokenizer, "tool_use"))
        return self._faithful

    def examples(self, rows: Iterator[tuple[Row, Columns]]) -> Iterator[Example]:
        """The tokenizer lets go of the GIL, so a batch is encoded while the next is rendered."""
        with ThreadPoolExecutor(1) as pool:
            jobs: deque[Future[list[Example]]] = deque()
            for batch in self._batches(rows):
                jobs.append(pool.submit(self._encoded, batch))
                if len(jobs) > 1:
                    yield from jobs.popleft().result()
            yield from jobs.pop().result()

    def _batches(self, rows: Iterator[tuple[Row, Columns]]) -> Iterator[list[Example]]:
        batch, size = [], 0
        for row, layout in rows:
            batch.append(self._rendered(row, layout))
            size += 100 + sum(len(passage.text) for passage in batch[-1].passages)
            if size > BATCH:
                yield batch
                batch, size = [], 0
        yield batch

    def prompt_ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        safe = self._as_typed([dict(message) for message in messages], "the prompt", [])
        text = self._turns.render(safe, prompt=True)
        return self._encoder.encode([Passage(text, ())])[0].ids.tolist()

    def _rendered(self, row: Row, layout: Columns) -> Example:
        example = Example(row.origin)
        try:
            if "text" in layout:
                self._render_text(as_text(row.cells.get(layout["text"]), "text"), example)
            else:
                self._render_chat(read_conversation(row.cells, layout, self._system), example)
        except BadRow as error:
            raise LaunchError(f"{row.origin}: {error}") from None
        except TemplateOverLimit as error:
            raise LaunchError(f"{row.origin}: {error}. Set `tokenizer.chat_template`.") from None
        except TemplateRejected as error:
            raise LaunchError(f"{row.origin}: {str(error).rstrip('.')}. {REMEDY}") from None
        except RecursionError:
            raise nested_too_deeply(row.origin) from None
        return example

    def _render_text(self, text: str, example: Example) -> None:
        """Plain text has no messages, so the markers in it are meant as markers."""
        _check(text, example.origin)
        if not text.strip():
            example.notes.append(("empty", "it has no text"))
            return
        text = (
            text.rstrip() if self._eos and text.rstrip().endswith(self._eos) else text + self._eos
        )
        example.passages = [Passage(text, ((0, len(text)),))]

    def _render_chat(self, chat: Conversation, example: Example) -> None:
        answers = _usable_answers(chat, example.notes)
        if not answers:
            return
        typed: list[str] = []
        messages = self._as_typed(chat.messages[: answers[-1] + 1], example.origin, typed)
        tools = chat.tools and self._as_typed(chat.tools, example.origin, typed)
        if typed:
            example.notes.append(("typed marker", f"{typed[0]} is trained as text"))
        example.answer_count = len(answers)
        turns = self._faithful_to_tools if tools else self._faithful
        example.passages = turns.passages(Conversation(messages, answers, tools), self._too_long)

    def _as_typed(self, value: Any, origin: str, typed: list[str], depth: int = 0) -> Any:
        """A copy in which markers are only text. Those found are added to `typed`."""
        if isinstance(value, str):
            _check(value, origin)
            while found := self._marker.search(value):  # again, if one marker hid another
                typed.append(found[0])
                value = self._marker.sub(lambda match: match[0][0] + BREAK + match[0][1:], value)
            return value
        if depth > MAX_NESTING:
            raise nested_too_deeply(origin)
        if isinstance(value, list):
            return [self._as_typed(item, origin, typed, depth + 1) for item in value]
        if isinstance(value, dict):
            return {
                # A message's own keys are ours. Deeper ones, as of arguments, are the user's.
                key if depth < 2 else self._as_typed(key, origin, typed): self._as_typed(
                    item, origin, typed, depth + 1
                )
                for key, item in value.items()
            }
        return value

    def _too_long(self, text: str) -> bool:
        return self._encoder.far_exceeds(text, self._max_length)

    def _encoded(self, batch: list[Example]) -> list[Example]:
        for example in batch:
            example.passages = self._worth_encoding(example.passages)
        encoded = iter(self._encoder.encode([p for example in batch for p in example.passages]))
        for example in batch:
            sequences = [next(encoded) for _ in example.passages]
            if not example.notes or example.notes[-1][0] != "empty":
                self._fit(example, sequences)
        return batch

    def _worth_encoding(self, passages: list[Passage]) -> list[Passage]:
        """Encoding takes a hundred bytes a character, so huge answers are dropped unencoded."""
        longest = max((passage.text for passage in passages), key=len, default="")
        if len(longest) < 4 * SLICE or not self._too_long(longest):
            return passages
        position = next(at for at, passage in enumerate(passages) if self._too_long(passage.text))
        text, spans = passages[position].text, passages[position].spans
        count = bisect_left(spans, True, key=lambda span: self._too_long(text[: span[1]]))
        kept = [Passage(text[: spans[count - 1][1]], spans[:count])] if count else []
        return passages[:position] + kept

    def _fit(self, example: Example, sequences: list[Tokens]) -> None:
        limit = self._max_length
        for tokens in sequences:
            spans = tuple(span for span in tokens.spans if span[0] < span[1] <= limit)
            if spans:
                ids = tokens.ids if len(tokens.ids) <= limit else tokens.ids[: spans[-1][1]]
                example.sequences.append(Tokens(ids, spans))
            if len(spans) < len(tokens.spans):
                break
        kept = sum(len(tokens.spans) for tokens in example.sequences)
        if not kept and sequences and len(sequences[0].ids) < 2:
            example.notes = [("empty", "it has no token to predict")]
        elif not kept:
            length = f"{sequences[0].spans[0][1]:,} tokens," if sequences else "far"
            example.notes = [("too long", f"{length} over the limit of {limit:,}")]
        elif kept < example.answer_count:
            details = f"{kept} of its {example.answer_count} answers fit in {limit:,} tokens"
            example.notes.append(("shortened", details))


def _check(text: str, origin: str) -> None:
    if len(text) > MAX_ROW:
        raise row_too_long(origin)
    check_text(text, origin)


def _usable_answers(chat: Conversation, notes: list[tuple[str, str]]) -> list[int]:
    """The answers that have a prompt and something to learn. What is left out goes in `notes`."""
    messages = chat.messages
    answers = [
        index
        for index in chat.answers
        if index and (messages[index]["content"].strip() or "tool_calls" in messages[index])
    ]
    prompts = [message["content"] for message in messages if message["role"] == "user"]
    if not answers:
        notes.append(("empty", "it has no answer to train on"))
    elif prompts and not any(map(str.strip, prompts)):
        notes.append(("empty", "it has no prompt"))
        return []
    elif len(answers) < len(chat.answers):
        notes.append(("unused turn", "an answer is empty, or has nothing before it"))
    elif messages[-1]["role"] != "assistant":
        notes.append(("unused turn", "its last message has no answer"))
    return answers


def encode_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids that training would put before the next answer."""
    return ExampleMaker(tokenizer, max_length=0).prompt_ids(messages)
