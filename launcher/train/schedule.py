"""The learning rate as a function of the step alone."""

from math import ceil, cos, pi

from launcher.recipe import Recipe


def learning_rate(recipe: Recipe, step: int, total: int) -> float:
    """Steps count from 1, and none of them has a rate of zero."""
    settings, peak = recipe.train, recipe.learning_rate
    warmup = settings.warmup if settings.warmup >= 1 else ceil(settings.warmup * total)
    if step <= warmup:
        return peak * step / warmup
    done = (step - 1 - warmup) / (total - warmup)
    shapes = {"cosine": (1 + cos(pi * done)) / 2, "linear": 1 - done, "constant": 1.0}
    return peak * shapes[settings.schedule]
