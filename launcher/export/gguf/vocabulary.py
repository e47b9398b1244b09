"""The tokenizer as GGUF fields, proven to give the ids that training gave."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from launcher.data import encode_prompt
from launcher.export.gguf import Unconvertible
from launcher.export.gguf.emulator import NEVER_STRIP, Encoder, llama_cpp_encoder
from launcher.export.rules import Rules
from launcher.tokenizer import Tokenizer
from launcher.tokenizer.probes import differing_share
from launcher.tokenizer.template import ChatTemplate, TemplateRejected

ROLES = {"bos": "bos", "eos": "eos", "unk": "unknown", "pad": "padding"}
CHAT = [
    {"role": "user", "content": "What is 2 + 2?"},
    {"role": "assistant", "content": "It is 4."},
    {"role": "user", "content": "And twice that?"},
]
# llama.cpp merges SentencePiece tokens by score, and tokenizer.json by pair. The two can differ
# where scores were tied. This is the largest share of differing tokens that is accepted.
TIE_TOLERANCE = 0.02


@dataclass(frozen=True)
class Vocabulary:
    fields: dict[str, Any]  # the `tokenizer.ggml.*` keys, without that prefix
    notes: list[str]
    strips: bool  # whether llama.cpp is to drop white space after special tokens

    def model_name(self, wanted: str) -> str:
        """llama.cpp has no key for `strips`. It looks for Phi-3 in the model's name."""
        name = re.sub(r"(?i)(phi)-?3", r"\1 3", wanted)
        return f"{name} (phi3)" if self.strips else name


def gguf_vocabulary(tokenizer: Tokenizer, rows: int, stop_ids: Sequence[int]) -> Vocabulary:
    rules = Rules(tokenizer)
    if max(rules.tokens) >= rows:
        raise Unconvertible(f"it has token id {max(rules.tokens):,} but only {rows:,} rows")
    fields = _tokens(rules, rows, stop_ids) | _special_ids(tokenizer, stop_ids)
    if rules.is_byte_level:
        candidates = [fields | _byte_level(rules)]
    elif rules.is_sentencepiece_bpe:
        scores = [rules.scores.get(token, -float(rows)) for token in fields["tokens"]]
        fields |= {"model": "llama", "pre": "default", "scores": scores}
        candidates = [fields | {"add_space_prefix": prefix} for prefix in (True, False)]
    else:
        raise Unconvertible(
            "its tokenizer is neither a byte-level BPE nor a SentencePiece BPE with byte fallback"
        )
    return _closest(rules, candidates)


def _tokens(rules: Rules, rows: int, stop_ids: Sequence[int]) -> dict[str, Any]:
    unknown = rules.spec["model"].get("unk_token") if not rules.is_byte_level else None
    taken = set(rules.tokens.values())
    tokens, types = [], []
    for index in range(rows):
        token = rules.tokens.get(index)
        if token is None:  # llama.cpp wants a token for each row, and no two alike
            token, kind = f"[PAD{index}]", TokenType.UNUSED
            while token in taken:
                token += "_"
        elif token == unknown:
            kind = TokenType.UNKNOWN
        elif "▁" in token and rules.whole_tokens.get(index) is False and not rules.is_byte_level:
            kind = TokenType.NORMAL  # Gemma's runs of spaces: llama.cpp would print them as ▁
        elif index in rules.whole_tokens:
            is_control = rules.whole_tokens[index] or index in stop_ids
            kind = TokenType.CONTROL if is_control else TokenType.USER_DEFINED
        elif rules.is_byte_token(token):
            kind = TokenType.BYTE
        else:
            kind = TokenType.NORMAL
        tokens.append(token)
        types.append(int(kind))
    return {"tokens": tokens, "token_type": types}


def _special_ids(tokenizer: Tokenizer, stop_ids: Sequence[int]) -> dict[str, Any]:
    ids = {name: tokenizer.id_of(f"{role}_token") for role, name in ROLES.items()}
    # llama.cpp has three places for ids that end an answer; the template's own comes first.
    chat = _render(tokenizer, CHAT) or ""
    answer_onwards = chat.partition(CHAT[1]["content"])[2]
    following = tokenizer.backend.encode(answer_onwards, add_special_tokens=False).ids
    stops = list(dict.fromkeys([*(i for i in following if i in stop_ids), *stop_ids]))
    if stops:
        ids["eos"] = stops[0] if ids["eos"] is None else ids["eos"]
        ids["eot"] = stops[0]
        ids["eom"] = next((index for index in stops[1:] if index != ids["eos"]), None)
    fields = {f"{name}_token_id": index for name, index in ids.items() if index is not None}
    every_stop = {"eos_token_ids": stops} if stops else {}  # Ollama's key
    return fields | every_stop | {"add_bos_token": tokenizer.adds_bos, "add_eos_token": False}


def _byte_level(rules: Rules) -> dict[str, Any]:
    name = rules.pre_tokenizer_name
    if name is None:
        raise Unconvertible(
            "its tokenizer splits text by rules that match none of the llama.cpp pre-tokenizers "
            "known here (see `pre_tokenizer` in tokenizer.json)"
        )
    if others := rules.normalizers - {"NFC"}:
        raise Unconvertible(f"its tokenizer normalizes text ({min(others)}); llama.cpp does not")
    if not rules.merges:
        raise Unconvertible("its tokenizer has no merges, without which llama.cpp will not load")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in rules.merges]}


def _closest(rules: Rules, candidates: list[dict[str, Any]]) -> Vocabulary:
    """The candidate that gives training's ids: for chats first, and then for plain text.

    llama.cpp puts SentencePiece's leading space after every special token or after none, whereas
    some tokenizers put it at the very start only.
    """
    plain = {text: rules.encode(text) for text in rules.probes}
    if "NFC" in rules.normalizers:
        normalize = rules.tokenizer.backend.normalizer.normalize_str
        plain = {normalize(text): ids for text, ids in plain.items()}
    chats = _chats(rules.tokenizer)
    strips = rules.strips_after_tokens and set(rules.tokens.values()) >= {"</s>", *NEVER_STRIP}
    encoders = [llama_cpp_encoder(fields, strips) for fields in candidates]
    wrong = [(_differing(encode, chats), _differing(encode, plain)) for encode in encoders]
    for_chats = min(range(len(wrong)), key=lambda index: tuple(map(len, wrong[index])))
    for_plain = min(range(len(wrong)), key=lambda index: len(wrong[index][1]))
    wrong_chats, wrong_plain = wrong[for_chats][0], wrong[for_plain][1]

    found = [wrong_plain.get(text, ids) for text, ids in plain.items()]
    share = differing_share(found, list(plain.values()))
    for text, ids in (wrong_plain | wrong_chats).items():
        only_split_differs = _spelling(rules, ids) == _spelling(rules, (plain | chats)[text])
        if rules.is_byte_level or share > TIE_TOLERANCE or not only_split_differs:
            raise Unconvertible(f"llama.cpp would give other token ids than training for {text!r}")
    notes = []
    if "NFC" in rules.normalizers:
        notes.append("llama.cpp does not normalize text: give it composed characters (NFC).")
    if candidates[0]["pre"] in ("tekken", "gpt-4o"):
        notes.append("llama.cpp splits words at combining marks, as in Hindi; training did not.")
    if wrong_chats:
        notes.append(
            "llama.cpp cannot place SentencePiece's leading space as this tokenizer does, so a "
            "chat differs from training by a space beside a special token."
        )
    if for_chats != for_plain:
        notes.append("The leading space is set for chats. Type it yourself before a raw prompt.")
    if wrong_plain:
        notes.append(
            f"llama.cpp splits {share:.2%} of the test texts' tokens otherwise than training did, "
            f"as in {next(iter(wrong_plain))!r}."
        )
    return Vocabulary(candidates[for_chats], notes, strips)


def _chats(tokenizer: Tokenizer) -> dict[str, list[int]]:
    """Prompts as llama.cpp is given them, less the BOS that it adds, and training's ids."""
    bos = tokenizer.named_tokens["bos_token"] if tokenizer.adds_bos else ""
    return {
        text.removeprefix(bos): encode_prompt(tokenizer, messages)[bool(bos) :]
        for messages in (CHAT[:1], CHAT)
        if (text := _render(tokenizer, messages))
    }


def _render(tokenizer: Tokenizer, messages: list[dict[str, str]]) -> str | None:
    if tokenizer.chat_template is None:
        return None
    template = ChatTemplate(tokenizer.chat_template, tokenizer.named_tokens)
    try:
        return template.render(messages, add_generation_prompt=True)
    except TemplateRejected:  # some take one turn only
        return None


def _differing(encode: Encoder, expected: dict[str, list[int]]) -> dict[str, list[int]]:
    return {text: found for text, ids in expected.items() if (found := encode(text)) != ids}


def _spelling(rules: Rules, ids: list[int]) -> str:
    """The tokens run together, less a space at the start or after a token that is kept whole."""
    text = ""
    for index in ids:
        text += f"\0{index}\0" if index in rules.whole_tokens else rules.tokens[index]
    return re.sub("(^|\0)▁+", r"\1", text)
