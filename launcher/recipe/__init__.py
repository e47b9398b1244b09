"""The recipe: its schema, and reading one from a file."""

from launcher.recipe.schema import Recipe

__all__ = ["Recipe"]
