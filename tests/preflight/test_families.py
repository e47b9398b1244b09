"""Today's families, wrappers included, are checked whole and repaired in their own class."""

import json
import random
import shutil
from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from launcher.model import mismatch
from launcher.model.skeleton import meta_model
from launcher.model.traits import FAMILIES as TRAITS
from launcher.preflight import inspect, rows_to_train
from launcher.recipe.schema import TokenizerSettings
from tests.families import CHATML, FAMILIES, PIECES, VOCAB_SIZE, family_model, stock_model
from tests.model.folders import bitsandbytes_model, fp8_model, mxfp4_model
from tests.preflight import folders
from tests.preflight.helpers import codes, edit_json, refusal, repaired, written

LISTED = [kind for kind, traits in TRAITS.items() if traits.extra_vectors is not None]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return tmp_path_factory.mktemp("families")


@pytest.fixture
def source(made, family, tmp_path):
    if not (made / family).exists():
        family_model(made / family, family)
    return shutil.copytree(made / family, tmp_path / "source")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_grown_model_keeps_its_class_its_tensors_and_its_files(source, tmp_path):
    assert codes(inspect(source, must_train=True)) <= {"not-portable"}
    settings = TokenizerSettings(add_tokens=[f"<new{number}>" for number in range(80)])
    out = repaired(source, tmp_path / "out", settings)
    last = rows_to_train(out)[-1]
    assert last >= VOCAB_SIZE
    assert stock_model(out)(input_ids=torch.tensor([[1, last]])).logits.shape[-1] == last + 1
    before, after = (load_file(folder / "model.safetensors") for folder in (source, out))
    assert before.keys() == after.keys()
    for name, tensor in before.items():
        kept = slice(PIECES) if tensor.shape[:1] == (VOCAB_SIZE,) else ...  # the rest was spare
        assert torch.equal(after[name][kept], tensor[kept])
    assert {path.name for path in source.iterdir()} <= {path.name for path in out.iterdir()}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_missing_or_misshapen_tensor_is_refused(source, family):
    tensors = load_file(source / "model.safetensors")
    towers = [name for name in tensors if "vis" in name]
    experts = [name for name in tensors if ".experts." in name]
    rng = random.Random(family)
    for name in (rng.choice(sorted(group)) for group in (tensors, towers, experts) if group):
        save_file({k: t for k, t in tensors.items() if k != name}, source / "model.safetensors")
        finding = refusal(source)
        assert finding.code == "weights-mismatch"
        assert name in finding.message or name in experts
        save_file(tensors | {name: torch.zeros(3, 5)}, source / "model.safetensors")
        assert refusal(source).code in ("weights-mismatch", "foreign-vocabulary")


@pytest.mark.parametrize("family", ["qwen3_5", "mistral3"])
@pytest.mark.parametrize(
    ("change", "code"),
    [
        ({"num_hidden_layers": 1, "layer_types": None}, "weights-mismatch"),
        ({"intermediate_size": 96}, "weights-mismatch"),
        ({"hidden_act": "swoosh"}, "damaged-settings"),
        ({"rms_norm_eps": "small"}, "damaged-settings"),
    ],
)
def test_the_nested_config_is_held_to_the_weights(source, change, code):
    text = json.loads((source / "config.json").read_bytes())["text_config"]
    edit_json(source / "config.json", text_config=text | change)
    assert refusal(source).code == code


@pytest.mark.parametrize("family", ["gemma3"])
def test_ids_are_repaired_inside_and_outside_the_nested_config(source):
    text = json.loads((source / "config.json").read_bytes())["text_config"]
    edit_json(source / "config.json", text_config=text | {"pad_token_id": -1}, eos_token_id=9999)
    config = inspect(source).config
    assert config["text_config"]["pad_token_id"] == text["pad_token_id"]
    assert config["eos_token_id"] == text["eos_token_id"]


@pytest.mark.parametrize("family", ["mistral3"])
def test_a_template_that_only_the_processor_has_is_trained_with(source):
    (source / "chat_template.json").write_text(json.dumps({"chat_template": CHATML + " "}))
    assert "chat_template.json" in inspect(source).tokenizer.files
    chosen = inspect(source, TokenizerSettings(chat_template="alpaca"))
    assert "chat_template.json" not in chosen.tokenizer.files
    (source / "chat_template.jinja").unlink()
    tokenizer = inspect(source, TokenizerSettings()).tokenizer
    assert tokenizer.chat_template == CHATML + " "


@pytest.mark.parametrize(
    ("make", "scales"),
    [
        (partial(fp8_model, family="qwen3_moe"), "_scale_inv"),
        (partial(fp8_model, family="ministral3", scaling="tensor"), "_scale_inv"),
        (mxfp4_model, "_scales"),
        (partial(bitsandbytes_model, family="qwen3"), ".absmax"),
    ],
)
def test_a_quantized_model_passes_whole_and_can_grow(make, scales, tmp_path):
    source, _ = make(tmp_path / "source")
    assert {f.code for f in inspect(source, must_train=True).findings} <= {"not-portable"}
    settings = TokenizerSettings(add_tokens=[f"<new{number}>" for number in range(80)])
    out = repaired(source, tmp_path / "out", settings)
    assert inspect(out).findings == () and rows_to_train(out)[-1] >= VOCAB_SIZE
    tensors = load_file(source / "model.safetensors")
    scale = next(name for name in tensors if name.endswith(scales))
    for lost in (scale, scale.removesuffix(scales)):
        kept = {name: tensor for name, tensor in tensors.items() if not name.startswith(lost)}
        save_file(kept, source / "model.safetensors")
        assert refusal(source).code == "weights-mismatch"


@pytest.mark.parametrize("family", ["gemma3"])
def test_a_tied_head_may_be_stored_too(source):
    tensors = load_file(source / "model.safetensors")
    head = {
        "language_model.lm_head.weight": tensors["language_model.model.embed_tokens.weight"] + 0
    }
    save_file(tensors | head, source / "model.safetensors")
    assert codes(inspect(source)) == {"not-portable"}


@pytest.mark.parametrize("kind", LISTED)
@pytest.mark.parametrize("tied", [True, False])
def test_the_listed_tensors_are_those_that_transformers_builds(kind, tied):
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_hidden_layers": 2, "vocab_size": 99}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2} | (
        {"head_dim": 10} if tied else {}
    )
    config = AutoConfig.for_model(kind, **sizes, **heads, tie_word_embeddings=tied, pad_token_id=0)
    assert not mismatch.needs_torch(config.to_dict())
    shapes = {name: tuple(t.shape) for name, t in meta_model(config).state_dict().items()}
    assert mismatch.compare_with_list(config, shapes) == mismatch.Mismatch()
    damaged = {
        name.removeprefix("model."): size for name, size in shapes.items() if "up_" not in name
    }
    del damaged["lm_head.weight"]
    listed, loaded = (
        compare(config, damaged)
        for compare in (mismatch.compare_with_list, mismatch.compare_by_loading)
    )
    assert listed == loaded


@pytest.mark.parametrize(
    "config",
    [
        {"model_type": "t5"},
        {"model_type": "bart"},
        {"model_type": "bert", "architectures": ["BertForMaskedLM"]},
    ],
)
def test_check_refuses_a_model_that_cannot_be_trained(config, tmp_path):
    folder = folders.chat_folder()
    folder.files["config.json"] = config
    finding = inspect(written(folder, tmp_path), must_train=True).findings[-1]
    assert (finding.severity, finding.code) == ("refuse", "architecture")
