"""Checks on a model folder, each with its repair, and a read-back with stock transformers."""

__lazy_modules__ = ["launcher.preflight.display", "launcher.preflight.write"]  # for a quick start

from launcher.preflight.checks.tokenizer import tokenizer_files
from launcher.preflight.diagnosis import Diagnosis, inspect, inspect_tokenizer
from launcher.preflight.display import show
from launcher.preflight.findings import Finding
from launcher.preflight.record import rows_to_train, source_changes, verify_unchanged
from launcher.preflight.write import write_repaired

__all__ = [
    "Diagnosis",
    "Finding",
    "inspect",
    "inspect_tokenizer",
    "rows_to_train",
    "show",
    "source_changes",
    "tokenizer_files",
    "verify_unchanged",
    "write_repaired",
]
