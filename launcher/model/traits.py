"""What differs between model families and cannot be read from their configs, in one table."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple


@dataclass(frozen=True)
class Blocks:
    """How a family's layers are built, for the fused path. The defaults describe Llama."""

    attention: bool = True
    """Grouped-query attention with rotary positions. Otherwise the stock module stays."""
    attention_norm: str = "input_layernorm"
    """The norm whose result only the attention reads."""
    mlp: str = "mlp"
    mlp_norm: str | None = "post_attention_layernorm"
    """The norm whose result only the MLP reads."""
    mlp_linears: tuple[str, ...] = ("gate_proj", "up_proj", "down_proj")
    only_adds: bool = True
    """A layer adds each block's result to the block's input, and does nothing else."""
    plain_norms: bool = True
    """Each `RMSNorm` normalises the whole of the last dimension."""
    norm_offset: int = 0
    """Added to a norm's stored scale."""
    gated_query: bool = False
    """Each head's query is followed by a gate for its output."""
    window_in_config: bool = False
    """The config's `sliding_window` holds for every layer."""
    angles_listed_twice: bool = True
    """The rotary tables repeat each angle, once for each half of a head."""


@dataclass(frozen=True)
class Traits:
    blocks: Blocks | None = None
    """Without these, a family takes the packed path."""
    packs: bool = True
    """False where transformers' flags promise more than the packed path finds."""
    window_only_in_mask: bool = False
    """The attention function is never told the window, so only shorter examples can be packed."""
    positions_follow_pad_id: bool = False
    """The first token's position is the pad token's id plus one, which shortens the context."""
    own_mask: str | None = None
    """The layers' attention module, if it chooses its keys itself and so needs whole sequences."""
    refusal: str | None = None
    """Why the family cannot be trained, where neither its config nor its signature shows that."""
    multiplies_logits: bool = False
    """By `logits_scaling`, which other families divide by."""
    transposed_weights: bool = False
    """Linear layers store (inputs, outputs), as transformers' Conv1D does."""
    extra_vectors: tuple[str, ...] | None = None
    """If a layer stores Llama's tensors, those that it stores besides. See `mismatch.py`."""


LLAMA = Blocks()
MISTRAL = Blocks(window_in_config=True)
GEMMA_2 = Blocks(norm_offset=1, mlp_norm="pre_feedforward_layernorm", only_adds=False)
QWEN_3_5 = Blocks(norm_offset=1, gated_query=True)
ONLY_MLP = Blocks(attention=False)
BIDIRECTIONAL = "in this model a token sees those after it, so it cannot learn to predict them"
NEEDS_MORE = "this model cannot run on text alone, since it needs"
DRAFTER = Traits(refusal=f"{NEEDS_MORE} the hidden states of the model that it drafts for")
QKV_BIASES = tuple(f"self_attn.{part}_proj.bias" for part in "qkv")
QK_NORMS = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
MLP_NORMS = ("pre_feedforward_layernorm.weight", "post_feedforward_layernorm.weight")
# The heads of both kinds transform the hidden states first.
BERT_DECODERS = (
    "bert bert-generation big_bird electra ernie megatron-bert modernbert-decoder rembert "
    "roc_bert roformer"
)
ROBERTA_DECODERS = (
    "camembert data2vec-text roberta roberta-prelayernorm xlm-roberta xlm-roberta-xl xmod"
)
# The self-check would send these to the general path, after the plan had named another.
UNPACKABLE = (
    "blt cohere2_vision doge dory ergo git inkling_text inkling2_text inkling2_loop_text "
    "kosmos-2.5 minicpm3 recurrent_gemma xlstm zaya"
)

FAMILIES = {
    "llama": Traits(LLAMA, extra_vectors=()),
    "smollm3": Traits(LLAMA, extra_vectors=()),
    "granite": Traits(Blocks(only_adds=False), extra_vectors=()),
    "qwen2": Traits(LLAMA, extra_vectors=QKV_BIASES),
    "qwen3": Traits(LLAMA, extra_vectors=QK_NORMS),
    "qwen3_moe": Traits(LLAMA),
    "qwen3_5_text": Traits(QWEN_3_5),
    "qwen3_5_moe_text": Traits(QWEN_3_5),
    "qwen4_text": Traits(replace(ONLY_MLP, plain_norms=False, mlp_norm=None), own_mask="self_attn"),
    "mistral": Traits(MISTRAL, extra_vectors=()),
    "mixtral": Traits(MISTRAL),
    "ministral3": Traits(ONLY_MLP),
    "phi3": Traits(replace(MISTRAL, mlp_linears=("gate_up_proj", "down_proj"))),
    "gemma": Traits(Blocks(norm_offset=1), extra_vectors=()),
    "gemma2": Traits(GEMMA_2, extra_vectors=MLP_NORMS),
    "gemma3_text": Traits(GEMMA_2, extra_vectors=QK_NORMS + MLP_NORMS),
    "gemma4_text": Traits(replace(GEMMA_2, norm_offset=0)),
    "gpt_oss": Traits(Blocks(angles_listed_twice=False)),
    "deepseek_v3": Traits(ONLY_MLP),
    "lfm2": Traits(
        replace(ONLY_MLP, mlp="feed_forward", mlp_norm="ffn_norm", mlp_linears=("w1", "w3", "w2"))
    ),
    **dict.fromkeys(BERT_DECODERS.split(), Traits(packs=False)),
    **dict.fromkeys(ROBERTA_DECODERS.split(), Traits(packs=False, positions_follow_pad_id=True)),
    **dict.fromkeys(UNPACKABLE.split(), Traits(packs=False)),
    # It scales queries by their index in the batch, which shows only from token 8,192 on.
    "llama4_text": Traits(packs=False),
    "hyperclovax": Traits(multiplies_logits=True),
    "phimoe": Traits(window_only_in_mask=True),
    "qwen2_moe": Traits(window_only_in_mask=True),
    **dict.fromkeys(("cpmant", "diffusion_gemma", "xlnet"), Traits(refusal=BIDIRECTIONAL)),
    "gemma4_assistant": DRAFTER,
    "gemma4_unified_assistant": DRAFTER,
    "kosmos-2": Traits(refusal=f"{NEEDS_MORE} an image"),
    "reformer": Traits(refusal="this model trains only on sequences of certain fixed lengths"),
    "gpt2": Traits(transposed_weights=True),
}


def traits_of(model_type: str) -> Traits:
    """`model_type` is that of the text config."""
    return FAMILIES.get(model_type, Traits())


def traits_for(model: Any) -> Traits:
    """A wrapper has its language model's traits, unless it has a row of its own."""
    text = traits_of(model.config.get_text_config().model_type)
    return FAMILIES.get(model.config.model_type, text)


def mixers_of(layer: Any, traits: Traits) -> list[Any]:
    """A layer's parts that mix tokens other than by plain attention: nearly all convolve."""
    return [
        child
        for name, child in layer.named_children()
        if name == traits.own_mask or any("Conv1d" in type(x).__name__ for x in child.modules())
    ]


def delta_net_of(layer: Any) -> Any:
    """A layer's gated delta rule, the one mixer with a fused form, or None."""
    return getattr(layer, "linear_attn", None)


class LogitRule(NamedTuple):
    """The head's product is multiplied by `scale`, and then becomes cap * tanh(logit / cap)."""

    scale: float
    cap: float | None


def logit_rule(config: Any) -> LogitRule:
    """`config` is the text config. The self-check compares the result with the model's own."""

    def setting(name: str) -> float:
        return getattr(config, name, None) or 1.0

    scale = setting("logit_scale") * setting("lm_head_multiplier") * setting("output_multiplier")
    if traits_of(config.model_type).multiplies_logits:
        scale *= setting("logits_scaling")
    else:
        scale /= setting("logits_scaling")
    return LogitRule(scale, getattr(config, "final_logit_softcapping", None))
