"""The recipe's JSON Schema and its table in the manual, both made from the schema.

`python -m launcher.recipe.reference`, in the repository, brings them up to date.
"""

import json
import re
from pathlib import Path

from pydantic.fields import FieldInfo

from launcher.files import json_bytes
from launcher.recipe.document import dotted
from launcher.recipe.mistakes import fields, section_of
from launcher.recipe.schema import Recipe

SCHEMA_NAME = "recipe.schema.json"
TABLE = re.compile(r"(?<=<!-- generated -->\n).*(?=<!-- end -->)", re.DOTALL)


def json_schema() -> bytes:
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return json_bytes(dialect | Recipe.model_json_schema())


def with_table(page: str) -> str:
    rows = [
        f"| `{dotted(key)}` | {_default(info)} | {info.description} |\n"
        for key, info in fields()
        if not section_of(info)
    ]
    return TABLE.sub(lambda _: "| Key | Default | Meaning |\n|---|---|---|\n" + "".join(rows), page)


def _default(info: FieldInfo) -> str:
    if info.is_required():
        return "required"
    return f"`{info.default if isinstance(info.default, str) else json.dumps(info.default)}`"


if __name__ == "__main__":
    Path("recipes", SCHEMA_NAME).write_bytes(json_schema())
    manual = Path("docs/recipe.md")
    manual.write_text(with_table(manual.read_text()))
