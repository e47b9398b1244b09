"""Where the answers lie in what a chat template prints.

Nothing is searched for in the text, since an answer may be trimmed, or occur in its own prompt.
An answer is what the template adds to the prompt that inference would give it.
"""

import re
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

from launcher.data.conversation import Conversation
from launcher.data.conversation.values import BadRow, Message
from launcher.data.tokens.encode import Passage, Span
from launcher.data.tokens.markers import BREAK, ESCAPED_BREAK, any_of, is_reasoning_tag
from launcher.data.tokens.reasoning import (
    ANSWER,
    QUESTION,
    THINKING_IS_OFF,
    Kwargs,
    ReasoningStyle,
    typed_apart,
)
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import ChatTemplate, TemplateRejected

WINDOW = 8  # answers that are rendered together in a long conversation
SEAM = 32  # characters on each side of the place where a prompt meets its answer
_FIRST_WORD = re.compile(r"\s*\S*\s*")


@dataclass(frozen=True)
class Closing:
    """How the template ends a last answer."""

    trailer: str  # printed after the end-of-turn token, and not trained
    missing_stop: str = ""  # to add after an answer, if the template prints no such token
    missing_call_stop: str = ""  # and after a tool call


class Turns:
    """One template in one mode."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: ChatTemplate,
        kwargs: Kwargs,
        default_tools: list[dict[str, Any]] | None,
        reasoning_tags: tuple[str, str] | None,
    ):
        self._template, self.kwargs, self._default_tools = template, kwargs, default_tools
        added = tokenizer.backend.get_added_tokens_decoder().values()
        tokens = [token.content for token in added if token.content.strip()]
        self._token = any_of(text for text in tokens if not is_reasoning_tag(text))
        self._tokens = tuple(tokens)
        self._ids = lru_cache(maxsize=4096)(
            lambda text: tokenizer.backend.encode(text, add_special_tokens=False).ids
        )
        exchange = [_said("user", QUESTION), _said("assistant", ANSWER)]
        self.sample = self.render([*exchange, _said("user", QUESTION)], prompt=True)
        self._prompt_end = self.sample.rpartition(QUESTION)[2]
        self._closing = self._find_closing(exchange, tokenizer.named_tokens.get("eos_token", ""))
        self._reasoning = ReasoningStyle.probe(self.render, reasoning_tags)

    def render(self, messages: list[Message], tools: Any = None, *, prompt: bool = False) -> str:
        text = self._template.render(
            messages,
            tools=tools or self._default_tools,
            add_generation_prompt=prompt,
            kwargs=self.kwargs,
        )
        return text.replace(ESCAPED_BREAK, BREAK)

    def with_reasoning_apart(self, messages: list[Message]) -> list[Message]:
        """Reasoning typed into answers is set apart, if the template would cut or double it."""
        style = self._reasoning
        if style.keeps_typed:
            return messages
        return [typed_apart(message, style.tags, opened=style.opens) for message in messages]

    def passages(self, chat: Conversation, too_long: Callable[[str], bool]) -> list[Passage]:
        """One passage, or several where the template rewrites an answer once it is history.

        In a long conversation, answers after one that is `too_long` may be left out.
        """
        if len(chat.answers) > 2 * WINDOW and (whole := self._by_windows(chat)):
            return [whole]
        return list(self._by_answers(chat, too_long))

    def _by_answers(self, chat: Conversation, too_long: Callable[[str], bool]) -> Iterator[Passage]:
        text, spans, apart = "", list[Span](), False
        for count, index in enumerate(chat.answers, start=1):
            following, span = self._answer(chat, index)
            if spans and (
                apart or span[0] < spans[-1][1] or not following.startswith(text[: spans[-1][1]])
            ):
                yield Passage(text, tuple(spans), apart)
                spans = []
            text, apart = following, self._merges(following, span[0])
            spans.append(span)
            if count >= WINDOW and count.bit_count() == 1 and too_long(text):
                break
        yield Passage(text, tuple(spans), apart)

    def _merges(self, text: str, start: int) -> bool:
        """Whether encoding the answer with its prompt would change the prompt's tokens."""
        # Only the seam is encoded. Most rows have the same one, so the result is cached.
        is_usual = self._prompt_end.strip() and text.endswith(self._prompt_end, 0, start)
        end = self._prompt_end if is_usual else text[max(0, start - SEAM) : start]
        if end.endswith(self._tokens):
            return False
        opening = text[start : start + SEAM].partition(BREAK)[0]
        first_word = _FIRST_WORD.findall(opening)[0]
        alone = self._ids(end)
        return self._ids(end + first_word)[: len(alone)] != alone

    def _by_windows(self, chat: Conversation) -> Passage | None:
        """The same result in linear time, for a template that leaves history alone.

        Each window of turns is rendered behind the first exchange only. The result stands only
        if the windows add up to the whole conversation, character for character.
        """
        messages, trained = chat.messages, set(chat.answers)
        ends = [i + 1 for i in chat.answers[:-1] if messages[i + 1]["role"] == "user"]
        ends = [*ends[::WINDOW], chat.answers[-1] + 1]
        opening = [index for index in chat.answers if index < ends[0]]
        text, spans = "", list[Span]()
        for start, end in pairwise(ends):
            moved = [i - start + ends[0] for i in range(start, end) if i in trained]
            turns = messages[: ends[0]] + messages[start:end]
            window = Conversation(turns, opening + moved, chat.tools)
            try:
                passage, *others = self._by_answers(window, lambda _: False)
            except TemplateRejected:
                return None
            if others or passage.answer_apart:
                return None
            cut = passage.spans[len(opening) - 1][1]
            if not spans:
                text, spans = passage.text[:cut], list(passage.spans[: len(opening)])
            shift = len(text) - cut
            spans += [(a + shift, b + shift) for a, b in passage.spans[len(opening) :]]
            text += passage.text[cut : passage.spans[-1][1]]
        whole, last = self._answer(chat, chat.answers[-1])
        agrees = spans and spans[-1] == last and whole.startswith(text)
        return Passage(whole, tuple(spans)) if agrees else None

    def _answer(self, chat: Conversation, index: int) -> tuple[str, Span]:
        """The conversation up to and including an answer, and the span of that answer."""
        prompt = self.render(chat.messages[:index], chat.tools, prompt=True)
        text, start = self._continued(chat, index, prompt), len(prompt)
        closing = self._closing
        if closing.missing_stop:
            calls = "tool_calls" in chat.messages[index]
            text += closing.missing_call_stop if calls else closing.missing_stop
        end = len(text.removesuffix(closing.trailer).rstrip())
        if end <= start:
            raise TemplateRejected("the chat template drops an answer")
        return text, (start, end)

    def _continued(self, chat: Conversation, index: int, prompt: str) -> str:
        """The prompt, and then what the model must write for this answer."""
        history, answer, style = chat.messages[:index], chat.messages[index], self._reasoning
        reasoning = answer.get("reasoning_content", "")
        if reasoning and style.is_closed(prompt):
            raise BadRow(THINKING_IS_OFF)
        block = style.block(prompt, reasoning.strip())
        if not block or style.between is not None:
            text = self.render([*history, answer], chat.tools)
            if text.startswith(prompt) and (not block or style.closes(text[len(prompt) :])):
                return text
        # The finished turn does not begin as the prompt does, or it lacks the reasoning block.
        # So only the answer itself is taken from it.
        if block:
            answer = {key: value for key, value in answer.items() if key != "reasoning_content"}
        text = self.render([*history, answer], chat.tools)
        bare = self.render([*history, _said("assistant", ANSWER)], chat.tools)
        before = bare[: max(bare.rfind(ANSWER), 0)]
        earlier = _common_start(prompt, self.render(history, chat.tools)).rstrip()
        if not block and not text.startswith(earlier):
            # Some templates show the system prompt only while they prompt.
            found = before.rfind(ending := prompt[-8:])
            before = before[: found + len(ending)] if found >= 0 else before
        start = len(_common_start(before, text))
        if not before or before[start:].strip():
            raise TemplateRejected("the chat template's prompt does not lead to its answer")
        return prompt + block + text[start:]

    def _find_closing(self, exchange: list[Message], eos: str) -> Closing:
        if ANSWER not in (text := self.render(exchange)):
            raise TemplateRejected("the chat template drops the text of a plain answer")
        last = text.rpartition(ANSWER)[2]
        between = self.sample.rpartition(ANSWER)[2].partition(QUESTION)[0]
        # Tokens in a row end the turn together, but one before a role's name opens the next.
        stop = re.compile(f"(?:{self._token})(?:(?:{self._token})(?!\\w))*")
        if found := stop.search(last):
            end = found.start() + len(eos) if eos and found[0].startswith(eos) else found.end()
            # What only a last turn has, such as a final EOS, comes after the end of the turn.
            shared = stop.search(_common_start(last, between))
            return Closing(trailer=last[min(end, shared.end()) if shared else end :])
        # With no such token, a model stops at the one that opens the next turn, or else at EOS.
        opener = re.match(self._token, between.removeprefix(last))
        if not opener and not eos:
            raise TemplateRejected("neither the chat template nor an EOS token ends an answer")
        after_answer = opener[0] if opener else eos
        return Closing("", after_answer, (opener and self._result_opener()) or after_answer)

    def _result_opener(self) -> str | None:
        call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {}}}
        asked = [_said("user", QUESTION), _said("assistant", "") | {"tool_calls": [call]}]
        result = _said("tool", ANSWER) | {"tool_call_id": call["id"], "name": "f"}
        try:
            added = self.render([*asked, result]).removeprefix(self.render(asked))
        except TemplateRejected:
            return None
        opener = re.match(self._token, added)
        return opener[0] if opener else None


def sample_tool(name: str) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, "required": []}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def _common_start(one: str, other: str) -> str:
    lengths = range(1, len(one) + 1)
    return one[: bisect_left(lengths, True, key=lambda length: not other.startswith(one[:length]))]


def _said(role: str, content: str) -> Message:
    return {"role": role, "content": content}
