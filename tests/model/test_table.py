"""The table of families in docs/models.md. `python -m tests.model.test_table` rewrites it."""

from pathlib import Path

from launcher.export.gguf.families import FAMILIES as GGUF_FAMILIES
from launcher.model.shape import model_shape
from launcher.plan.hardware import Hardware
from launcher.plan.job import Job
from launcher.plan.path import expected_path
from launcher.recipe import Recipe
from launcher.recipe.reference import TABLE
from tests.families import FAMILIES, family_config
from tests.model.test_true_size import CHATS

PAGE = Path(__file__).parents[2] / "docs/models.md"
HEADER = ["Family", "Class", "Path", "Wrapper", "Hybrid", "Experts", "GGUF export"]


def row_of(family):
    shape = model_shape(family_config(family).to_dict())
    recipe = Recipe(model=family, output="run", data={"path": "data"})
    job = Job(recipe, shape, CHATS, Hardware(1, 2**35, 2**36, 1, 16, fast_bf16=True), 1)
    in_gguf = shape.text_config.model_type in GGUF_FAMILIES
    features = (shape.tower_parameters, shape.has_mixers, shape.experts, in_gguf)
    name = f"`{type(shape.model).__name__}`"
    return [family, name, expected_path(job), *("yes" if each else "" for each in features)]


def current_page():
    rows = [HEADER, ["---"] * len(HEADER), *map(row_of, sorted(FAMILIES))]
    return TABLE.sub("".join(f"| {' | '.join(row)} |\n" for row in rows), PAGE.read_text())


def test_the_table_is_up_to_date():
    assert PAGE.read_text() == current_page(), __doc__


if __name__ == "__main__":
    PAGE.write_text(current_page())
