"""A tokenizer held wholly in memory: read any format, write any format."""

from launcher.tokenizer.value import Tokenizer

__all__ = ["Tokenizer"]
