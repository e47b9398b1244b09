"""Files, to conversations, to token ids and targets, to the steps of an epoch."""

from launcher.data.cache import Dataset, Examples, Sequence, open_data
from launcher.data.display import sample_with_mask, show_summary
from launcher.data.prepare import data_changes, prepare_data
from launcher.data.tokens.examples import encode_prompt

__all__ = [
    "Dataset",
    "Examples",
    "Sequence",
    "data_changes",
    "encode_prompt",
    "open_data",
    "prepare_data",
    "sample_with_mask",
    "show_summary",
]
