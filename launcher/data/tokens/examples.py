"""Rows to examples: token ids with their targets, cut to length by whole turns."""

import re
from bisect import bisect_left
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from launcher.data.conversation import Conversation, read_conversation
from launcher.data.conversation.flags import row_is_trained
from launcher.data.conversation.values import BadRow, as_text
from launcher.data.formats.rows import check_text
from launcher.data.limits import MAX_NESTING, MAX_ROW, nested_too_deeply, row_too_long
from launcher.data.reader import MappedRow
from launcher.data.tokens.encode import SLICE, Encoder, Passage, Tokens
from launcher.data.tokens.fidelity import FaithfulTurns
from launcher.data.tokens.markers import BREAK, any_of, find_markers
from launcher.data.tokens.reasoning import ANSWER, Kwargs
from launcher.data.tokens.renderer import Renderer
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
    """A row as it is rendered and then encoded. If that leaves no sequences, it is skipped."""

    row: MappedRow
    template_kwargs: Kwargs | None = None  # None for plain text
    answer_count: int = 1
    passages: list[Passage] = field(default_factory=list)
    sequences: list[Tokens] = field(default_factory=list)
    notes: list[tuple[str, str]] = field(default_factory=list)  # a kind, and the details

    def parts(self) -> list[tuple[str, list[Tokens]]]:
        """Its origin and sequences. Each piece of a long text is an example of its own."""
        origin, count = self.row.origin, len(self.sequences)
        if self.template_kwargs is not None or count == 1:
            return [(origin, self.sequences)] * bool(count)
        numbered = enumerate(self.sequences, start=1)
        return [(f"{origin} (part {number} of {count})", [part]) for number, part in numbered]


class ExampleMaker:
    def __init__(self, tokenizer: Tokenizer, max_length: int, template_kwargs: Kwargs):
        self._max_length = max_length
        self._eos = tokenizer.named_tokens.get("eos_token", "")
        with _explained("tokenizer.chat_template"):
            self._renderer = Renderer(tokenizer, template_kwargs)
        markers = find_markers(tokenizer, self._renderer.default.sample)
        self._marker = re.compile(any_of(markers))
        self._encoder = Encoder(tokenizer, markers)

    def examples(self, rows: Iterator[MappedRow]) -> Iterator[Example]:
        """The tokenizer releases the GIL, so a batch is encoded while the next is rendered."""
        with ThreadPoolExecutor(1) as pool:
            jobs: deque[Future[list[Example]]] = deque()
            for batch in self._batches(rows):
                jobs.append(pool.submit(self._encoded, batch))
                if len(jobs) > 1:
                    yield from jobs.popleft().result()
            yield from jobs.pop().result()

    def example(self, row: MappedRow) -> Example:
        return self._encoded([self._rendered(row)])[0]

    def prompt_ids(self, messages: Sequence[Mapping[str, Any]]) -> list[int]:
        safe = self._escaped([dict(message) for message in messages], "the prompt", [])
        return self._ids(self._renderer.default.render(safe, prompt=True))

    def row_prompt_ids(self, row: MappedRow, *, as_plain_text: bool) -> list[int]:
        """The prompt for a row's last answer, or for the answer that it lacks."""
        with _explained(row.origin):
            row_is_trained(row.cells, row.unused)  # refuses media
            if as_plain_text and "prompt" in row.columns:
                text = as_text(row.cells.get(row.columns["prompt"]), "text")
                _check(text, row.origin)
                return self._ids(text) if text.strip() else []
            chat = read_conversation(row, needs_answer=False)
            asked = chat.messages[:-1] if _ends_in_answer(chat) else chat.messages
            if not any(turn["content"].strip() for turn in asked if turn["role"] != "system"):
                return []
            # With a stand-in for the answer, the prompt passes the same checks as in training.
            messages = [*asked, {"role": "assistant", "content": ANSWER}]
            chat = replace(chat, messages=messages, answers=[len(asked)])
            mode, chat = self._ready(chat, row.origin, [], by_answers=False)
            (passage,) = mode.passages(chat, self._too_long)
        return self._ids(passage.text[: passage.spans[0][0]])

    def _ids(self, text: str) -> list[int]:
        return self._encoder.encode([Passage(text, ())])[0].ids.tolist()

    def _batches(self, rows: Iterator[MappedRow]) -> Iterator[list[Example]]:
        batch, size = [], 0
        for row in rows:
            batch.append(self._rendered(row))
            size += 100 + sum(len(passage.text) for passage in batch[-1].passages)
            if size > BATCH:
                yield batch
                batch, size = [], 0
        yield batch

    def _rendered(self, row: MappedRow) -> Example:
        example = Example(row)
        with _explained(row.origin):
            if not row_is_trained(row.cells, row.unused):
                example.notes.append(("switched off", "a flag says not to train on it"))
            elif "text" in row.columns:
                self._render_text(as_text(row.cells.get(row.columns["text"]), "text"), example)
            else:
                self._render_chat(read_conversation(row), example)
        return example

    def _render_text(self, text: str, example: Example) -> None:
        """Special tokens in plain text are not escaped, since nothing else could put them there."""
        _check(text, example.row.origin)
        if not text.strip():
            example.notes.append(("empty", "it has no text"))
            return
        is_ended = self._eos and text.rstrip().endswith(self._eos)
        text = text.rstrip() if is_ended else text + self._eos
        example.passages = [Passage(text, ((0, len(text)),))]

    def _render_chat(self, chat: Conversation, example: Example) -> None:
        answers = _usable_answers(chat, example.notes)
        if not answers:
            return
        typed: list[str] = []
        chat = replace(chat, messages=chat.messages[: answers[-1] + 1], answers=answers)
        mode, chat = self._ready(chat, example.row.origin, typed, by_answers=True)
        if typed:
            example.notes.append(("typed marker", f"{typed[0]} is trained as text"))
        example.answer_count, example.template_kwargs = len(answers), mode.turns.kwargs
        example.passages = mode.passages(chat, self._too_long)

    def _ready(
        self, chat: Conversation, origin: str, typed: list[str], *, by_answers: bool
    ) -> tuple[FaithfulTurns, Conversation]:
        """The mode for a conversation, and the conversation as that mode's template must get it."""
        if chat.template_kwargs:
            chat = replace(chat, template_kwargs=self._escaped(chat.template_kwargs, origin, typed))
        mode = self._renderer.mode_for(chat, by_answers=by_answers)
        messages = self._escaped(mode.turns.with_reasoning_apart(chat.messages), origin, typed)
        tools = chat.tools and self._escaped(chat.tools, origin, typed)
        return mode, Conversation(messages, chat.answers, tools)

    def _escaped(self, value: Any, origin: str, typed: list[str], depth: int = 0) -> Any:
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
            return [self._escaped(item, origin, typed, depth + 1) for item in value]
        if isinstance(value, dict):
            return {
                # A message's own keys are ours. Deeper ones, as of arguments, are the user's.
                key if depth < 2 else self._escaped(key, origin, typed): self._escaped(
                    item, origin, typed, depth + 1
                )
                for key, item in value.items()
            }
        return value

    def _too_long(self, text: str) -> bool:
        return self._encoder.far_exceeds(text, self._max_length)

    def _encoded(self, batch: list[Example]) -> list[Example]:
        rendered = [example for example in batch if example.passages]
        for example in rendered:
            if example.template_kwargs is not None:
                example.passages = self._worth_encoding(example.passages)
        encoded = iter(self._encoder.encode([p for example in rendered for p in example.passages]))
        for example in rendered:
            sequences = [next(encoded) for _ in example.passages]
            if example.template_kwargs is None and len(sequences[0].ids) > self._max_length > 1:
                example.sequences = self._encoder.pieces(sequences[0], self._max_length)
                details = f"{len(sequences[0].ids):,} tokens, in {len(example.sequences):,} parts"
                example.notes.append(("in parts", details))
            else:
                self._keep_whole_answers(example, sequences)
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

    def _keep_whole_answers(self, example: Example, sequences: list[Tokens]) -> None:
        """Keep the answers that end within the length limit, and note what is lost."""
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


@contextmanager
def _explained(origin: str) -> Iterator[None]:
    """Add the file and line, and a remedy, to what goes wrong with a row."""
    try:
        yield
    except BadRow as error:
        raise LaunchError(f"{origin}: {error}") from None
    except TemplateOverLimit as error:
        raise LaunchError(f"{origin}: {error}. Set `tokenizer.chat_template`.") from None
    except TemplateRejected as error:
        raise LaunchError(f"{origin}: {str(error).rstrip('.')}. {REMEDY}") from None
    except RecursionError:
        raise nested_too_deeply(origin) from None


def _check(text: str, origin: str) -> None:
    if len(text) > MAX_ROW:
        raise row_too_long(origin)
    check_text(text, origin)


def _ends_in_answer(chat: Conversation) -> bool:
    return bool(chat.messages) and chat.messages[-1]["role"] == "assistant"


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
    elif not _ends_in_answer(chat):
        notes.append(("unused turn", "its last message has no answer"))
    return answers


def encode_prompt(
    tokenizer: Tokenizer,
    messages: Sequence[Mapping[str, Any]],
    template_kwargs: Mapping[str, Any] | None = None,
) -> list[int]:
    """The ids that training would put before the next answer."""
    return ExampleMaker(tokenizer, 0, dict(template_kwargs or {})).prompt_ids(messages)
