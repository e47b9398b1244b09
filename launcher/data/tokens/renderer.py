"""Conversations to text, each through the template and thinking mode that it needs."""

import json
from functools import lru_cache

from launcher.data.conversation import Conversation
from launcher.data.conversation.values import BadRow, Message
from launcher.data.tokens.fidelity import FaithfulTurns
from launcher.data.tokens.reasoning import QUESTION, Kwargs, tags_in, thinking_mode, typed_apart
from launcher.data.tokens.turns import Turns, sample_tool
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.template import (
    ChatTemplate,
    TemplateOverLimit,
    TemplateRejected,
    bundled_template,
)


class Renderer:
    def __init__(self, tokenizer: Tokenizer, kwargs: Kwargs):
        self._tokenizer, self._kwargs = tokenizer, kwargs
        self._sources = {"default": bundled_template("alpaca")} | tokenizer.chat_templates
        self._tags = tags_in(self._sources["default"])
        self._template = lru_cache(self._compile)
        self._mode = lru_cache(maxsize=256)(self._find_mode)
        self.default = self._mode("default", "{}", None).turns

    def mode_for(self, chat: Conversation, *, by_answers: bool) -> FaithfulTurns:
        """With `by_answers`, thinking is on if one has reasoning, unless the kwargs set it."""
        # Some models have a second template, which transformers takes when there are tools.
        name = "tool_use" if chat.tools and "tool_use" in self._sources else "default"
        own = json.dumps(chat.template_kwargs, default=str) if chat.template_kwargs else "{}"
        reasons = any(self._has_reasoning(chat.messages[index]) for index in chat.answers)
        return self._mode(name, own, reasons if by_answers else None)

    def _has_reasoning(self, answer: Message) -> bool:
        return "reasoning_content" in typed_apart(answer, self._tags, opened=bool(self._tags))

    def _compile(self, name: str) -> ChatTemplate:
        return ChatTemplate(self._sources[name], self._tokenizer.named_tokens)

    def _find_mode(self, name: str, own: str, has_reasoning: bool | None) -> FaithfulTurns:
        template, kwargs = self._template(name), self._kwargs | json.loads(own)
        for key in kwargs:
            if not key.isidentifier() or key in ("messages", "tools", "add_generation_prompt"):
                raise BadRow(f"`{key}` cannot be set in `chat_template_kwargs`. Remove it.")
        tools = None if name == "default" else [sample_tool("f")]  # it may not render without one

        def prompt(arguments: Kwargs) -> str:
            asked = [{"role": "user", "content": QUESTION}]
            try:
                return template.render(
                    asked, tools=tools, add_generation_prompt=True, kwargs=arguments
                )
            except TemplateOverLimit:
                raise
            except TemplateRejected:
                return ""

        if has_reasoning is not None:
            kwargs = thinking_mode(prompt, kwargs, has_reasoning)
        return FaithfulTurns(Turns(self._tokenizer, template, kwargs, tools, self._tags))
