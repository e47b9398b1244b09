"""Which weights get adapters, and which models are refused, from the config alone."""

import pytest
import transformers

from launcher.errors import LaunchError
from launcher.model.config import generating_class, parse_config
from launcher.model.shape import model_shape
from launcher.model.targets import adapter_targets
from launcher.recipe.schema import LoraSettings
from tests.families import FAMILIES, family_class, family_config


def targets_of(family, targets="all-linear", rank=16):
    shape = model_shape(family_config(family).to_dict())
    return adapter_targets(shape, LoraSettings(targets=targets, rank=rank))


@pytest.mark.parametrize("family", FAMILIES)
def test_counts_are_those_of_stock_peft_on_the_published_class(family):
    import torch
    from peft import LoraConfig, get_peft_model

    config, targets = family_config(family), targets_of(family)
    shape = model_shape(config.to_dict())
    with torch.device("meta"):
        model = family_class(family)(config)
    assert shape.parameters + shape.tower_parameters == model.num_parameters()
    settings = LoraConfig(
        r=16,
        target_modules=targets.modules,
        target_parameters=targets.experts,
        rank_pattern=dict.fromkeys(targets.experts, targets.expert_rank),
    )
    named = get_peft_model(model, settings).named_parameters()
    trained = {name: weight.numel() for name, weight in named if weight.requires_grad}
    assert sum(trained.values()) == targets.parameters
    assert not [name for name in trained if any(x in name for x in ("vis", "router", ".gate."))]


def test_experts_that_only_images_reach_get_no_adapter():
    shape = model_shape({"model_type": "ernie4_5_vl_moe"})
    experts = adapter_targets(shape, LoraSettings()).experts
    assert {name.split(".")[-3] for name in experts} == {"text_moe"}


def test_the_usual_names_reach_the_experts():
    assert targets_of("qwen3_moe", ["q_proj", "v_proj"]).experts == []
    assert targets_of("qwen3_moe", ["layers.1.mlp.experts.up_proj"]).experts == [
        "model.layers.1.mlp.experts.gate_up_proj"
    ]
    everything = targets_of("gpt_oss").experts
    assert len(everything) == 4
    for names in (["gate_proj", "up_proj", "down_proj"], ["experts"], ["w1", "w2"]):
        assert targets_of("gpt_oss", names).experts == everything


def test_a_subclass_of_linear_is_adapted_only_if_it_is_one_product():
    def modules(model_type):
        shape = model_shape({"model_type": model_type, "num_hidden_layers": 2})
        return {name.split(".")[-1] for name in adapter_targets(shape, LoraSettings()).modules}

    assert "query_key_value" in modules("falcon")
    assert modules("deepseek_v4") & {"o_a_proj", "o_b_proj"} == {"o_b_proj"}


@pytest.mark.parametrize(("rank", "expected"), [(1, 1), (16, 8)])
def test_the_rank_is_divided_among_a_tokens_experts(rank, expected):
    assert targets_of("qwen3_moe", rank=rank).expert_rank == expected


@pytest.mark.parametrize(
    ("family", "target", "cause"),
    [
        ("qwen3", "v_prok", "has no `v_prok`. Choose from .*v_proj"),
        ("qwen3", "self_attn", "has no `self_attn`"),
        ("gemma3", "fc1", "has no `fc1`"),  # only the vision tower has
        ("qwen3_moe", "gate", "routers stay frozen"),
        ("granitemoehybrid", "out_proj", "reads its weight directly"),
    ],
)
def test_a_target_that_cannot_train_is_refused(family, target, cause):
    with pytest.raises(LaunchError, match=f"lora.targets: .*{cause}"):
        targets_of(family, ["q_proj", target])


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "bart"}, "encoder-decoder"),
        ({"model_type": "bert"}, "sees those after it"),
        ({"model_type": "xlnet"}, "sees those after it"),
        ({"model_type": "gemma3_text", "use_bidirectional_attention": True}, "sees those after"),
        ({"model_type": "blip-2"}, "needs `pixel_values`"),
        ({"model_type": "vit"}, "cannot build a language model"),
        ({"model_type": "llama", "hidden_act": "none"}, "cannot build a language model"),
    ],
)
def test_a_model_that_cannot_learn_from_text_is_refused(config, cause):
    with pytest.raises(LaunchError, match=cause):
        model_shape(config)


def test_is_decoder_counts_only_where_the_layers_read_it():
    assert model_shape({"model_type": "gpt_neox", "is_decoder": False}).layers == 44
    assert model_shape({"model_type": "bert", "is_decoder": True}).layers == 12


@pytest.mark.parametrize(
    ("model_type", "reason"),
    [("kosmos-2", "needs an image"), ("gemma4_unified_assistant", "drafts for")],
)
def test_a_model_whose_forward_insists_on_more_than_text_is_refused(model_type, reason):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {model_type}")
    config = transformers.CONFIG_MAPPING[model_type]().to_dict()
    config["text_config"] = config["text_config"] or {"num_hidden_layers": 2}
    with pytest.raises(LaunchError, match=reason):
        model_shape(config)


def test_a_model_with_two_text_configs_has_no_generating_class():
    parts = {"text_encoder": {"model_type": "t5"}, "audio_encoder": {"model_type": "encodec"}}
    assert not generating_class(parse_config({"model_type": "musicgen", "decoder": {}} | parts))


def test_no_adapter_is_trained_that_peft_would_drop():
    if "unlimited_ocr" not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no Unlimited-OCR")
    with pytest.raises(LaunchError, match="PEFT would drop"):
        adapter_targets(model_shape({"model_type": "unlimited_ocr"}), LoraSettings())
