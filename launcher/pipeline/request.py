"""What a user asked for."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from launcher.recipe import Recipe, load_recipe
from launcher.run.folder import RunFolder
from launcher.run.inputs import length_of, read_inputs
from launcher.run.results import is_finished
from launcher.run.state import is_run


@dataclass(frozen=True)
class Request:
    recipe: Recipe
    arguments: tuple[str, ...]
    """The recipe's file and its overrides, as they were typed."""
    overwrite: bool = False

    @classmethod
    def load(cls, path: Path, overrides: Sequence[str] = (), overwrite: bool = False) -> "Request":
        """`RUN/recipe.yaml` means the folder that it lies in, unless the user names another."""
        recipe, home = load_recipe(path, overrides), RunFolder(path.resolve().parent)
        overridden = any(each.partition("=")[0].strip() == "output" for each in overrides)
        if path.resolve() == home.recipe and is_run(home) and not overridden:
            inputs = read_inputs(home)
            if inputs and inputs.recipe.output == recipe.output:  # else the user has edited it
                recipe = recipe.model_copy(update={"output": home.path})
        return cls(recipe, (str(path), *overrides), overwrite)

    @cached_property
    def run(self) -> RunFolder:
        return RunFolder(self.recipe.output.resolve())

    @property
    def looks_finished(self) -> bool:
        """A quick test that imports no stage. `prepare` makes the full one."""
        if self.overwrite or not is_finished(self.run):
            return False
        inputs = read_inputs(self.run)
        return inputs is None or length_of(inputs.recipe) == length_of(self.recipe)
