"""The save hook, for people who keep their own `transformers.Trainer`."""

from pathlib import Path
from typing import Any

from transformers import TrainerCallback

from launcher.tokenizer import Tokenizer


class SaveTokenizer(TrainerCallback):
    """Writes the whole tokenizer, from memory, into every checkpoint and into `output_dir`."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            self.tokenizer.write(Path(args.output_dir, f"checkpoint-{state.global_step}"))

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if args.should_save:
            self.tokenizer.write(Path(args.output_dir))
