"""The recipe: its schema, and reading one from a file."""

from launcher.recipe.load import load_recipe, recipe_text
from launcher.recipe.schema import Recipe

__all__ = ["Recipe", "load_recipe", "recipe_text"]
