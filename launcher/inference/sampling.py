"""How answers are drawn. It is apart from generation so that the commands' checks need no torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sampling:
    max_tokens: int
    temperature: float = 0  # 0 is greedy
