"""GGUF, for llama.cpp and Ollama."""

from launcher.errors import LaunchError


class Unconvertible(LaunchError):
    """A model that llama.cpp would load wrongly, or not at all, as we would write it."""

    def __init__(self, reason: str) -> None:
        super().__init__(
            f"This model cannot be written as GGUF: {reason}.\n"
            "Export it with `--format merged`, and try that folder in llama.cpp's own converter, "
            "convert_hf_to_gguf.py."
        )
