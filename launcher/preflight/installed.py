"""The installed transformers' own tables, read from its source because importing takes seconds.

A test holds each of them to the imported library.
"""

import ast
import re
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from launcher.preflight.findings import Json

GENERIC = "PreTrainedTokenizerFast"


@cache
def _source(name: str) -> str:
    spec = find_spec("transformers")
    assert spec and spec.origin
    path = Path(spec.origin).parent / "models" / name
    return path.read_text("utf-8") if path.is_file() else ""


def _pairs(file: str, table: str) -> dict[str, str]:
    blocks = re.findall(rf"^{table}\b.*?(?:^\)|\)$(?=\n\n))", _source(f"auto/{file}"), re.M | re.S)
    return dict(re.findall(r'"([\w.-]+)"[,:]\s+\(?\s*"(\w+)"', "".join(blocks)))


@cache
def config_classes() -> dict[str, str]:
    table = "CONFIG_MAPPING_NAMES"
    return _pairs("auto_mappings.py", table) | _pairs("configuration_auto.py", table)


@cache
def causal_classes() -> dict[str, str]:
    return _pairs("modeling_auto.py", "MODEL_FOR_CAUSAL_LM_MAPPING_NAMES")


@cache
def wrapper_classes() -> dict[str, str]:
    return _pairs("modeling_auto.py", "MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES")


@cache
def tokenizer_classes() -> dict[str, str]:
    return _pairs("tokenization_auto.py", "TOKENIZER_MAPPING_NAMES")


@cache
def overruling_types() -> frozenset[str]:
    """The model types for which AutoTokenizer ignores the class that a folder declares."""
    pattern = r"^MODELS_WITH_INCORRECT_HUB_TOKENIZER_CLASS\b.*?^\}"
    blocks = re.findall(pattern, _source("auto/tokenization_auto.py"), re.M | re.S)
    return frozenset(re.findall(r'"([\w.-]+)"', "".join(blocks)))


@cache
def config_defaults(model_type: str) -> Json:
    """The plain values that a model type takes for keys that its config.json leaves out."""
    if model_type not in config_classes():
        return {}
    moved = _pairs("auto_mappings.py", "SPECIAL_MODEL_TYPE_TO_MODULE_NAME")
    module = moved.get(model_type, model_type.replace("-", "_"))
    tree = ast.parse(_source(f"{module}/configuration_{module}.py"))
    return {
        field.target.id: field.value.value
        for node in tree.body
        if isinstance(node, ast.ClassDef) and node.name == config_classes()[model_type]
        for field in node.body
        if isinstance(field, ast.AnnAssign)
        and isinstance(field.target, ast.Name)
        and isinstance(field.value, ast.Constant)
    }
