"""What a user asked for."""

from dataclasses import dataclass
from functools import cached_property

from launcher.recipe import Recipe
from launcher.run.folder import RunFolder


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    arguments: tuple[str, ...]
    """The recipe's file and its overrides, as they were typed."""
    overwrite: bool = False

    @cached_property
    def run(self) -> RunFolder:
        return RunFolder(self.recipe.output.resolve())

    @property
    def looks_finished(self) -> bool:
        return self.run.final.is_dir() and not self.overwrite
