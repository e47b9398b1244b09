"""Files, to conversations, to token ids and targets, to the steps of an epoch."""

from launcher.data.cache import Dataset, Examples, Sequence, open_data
from launcher.data.display import sample_with_mask, show_summary
from launcher.data.paths import local_files, refuse_missing_files
from launcher.data.prepare import prepare_data
from launcher.data.prompts import (
    Prompt,
    Prompting,
    held_out_prompts,
    read_examples,
    read_prompts,
    trained_prompting,
)
from launcher.data.tokens.examples import encode_prompt

__all__ = [
    "Dataset",
    "Examples",
    "Prompt",
    "Prompting",
    "Sequence",
    "encode_prompt",
    "held_out_prompts",
    "local_files",
    "open_data",
    "prepare_data",
    "read_examples",
    "read_prompts",
    "refuse_missing_files",
    "sample_with_mask",
    "show_summary",
    "trained_prompting",
]
