"""The memory that a micro-batch takes while it passes through the model."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from launcher.model.shape import ModelShape, linear_size
from launcher.model.skeleton import is_experts, is_linear
from launcher.model.traits import mixers_of
from launcher.plan.job import Choices, Job
from launcher.plan.weights import dequantized_bytes

# What a mixer keeps for each channel that it convolves, as measured. transformers' own recurrences
# work in fp32, and Mamba's keeps its whole state for each token.
CONVOLUTION_ELEMENTS = 7
DELTA_RULE_ELEMENTS, DELTA_RULE_FP32_BYTES = 9, 6
RECURRENCE_BYTES = 125
BYTES_PER_STATE = 24
# On a CPU, attention keeps its weights for queries with up to this many keys.
KEYS_WITH_KEPT_WEIGHTS = 1024


@dataclass(frozen=True)
class LayerWidths:
    """Elements per token in each part of one layer."""

    attention: int  # queries, keys, values and the result
    normed_heads: int  # the same before their norms, and any gates
    mlp: int  # inside the dense MLPs
    norms: int  # the inputs of the layer's own norms
    convolved: int
    states: int  # a recurrence's state size for each channel; 1 where it is per head
    has_experts: bool
    linears: int  # how many


@lru_cache(maxsize=8)  # the planner asks for each of thousands of candidates
def _widths(shape: ModelShape) -> list[LayerWidths]:
    return [_widths_of(layer, shape) for layer in shape.layer_modules or [shape.model]]


def _widths_of(layer: Any, shape: ModelShape) -> LayerWidths:
    mixers = mixers_of(layer, shape.traits)
    mixing = {inner for mixer in mixers for inner in mixer.modules()}
    found = (x for x in layer.modules() if "Attention" in type(x).__name__ and x not in mixing)
    attention = next(found, None)
    heads = normed = 0
    if attention is not None:
        mixing.update(attention.modules())
        share = getattr(attention, "head_dim", 0) * shape.heads / shape.query_width or 1
        heads = int(2 * (shape.query_width + shape.key_width) * min(1, share))
        outputs = sum(linear_size(x)[1] for x in attention.modules() if is_linear(x))
        if any("Norm" in type(x).__name__ for x in attention.children()):
            normed = outputs - shape.hidden
            normed += 2 * max(0, normed - heads + int(shape.query_width * share))  # gates
    others = [linear_size(x) for x in layer.modules() if is_linear(x) and x not in mixing]
    return LayerWidths(
        attention=heads,
        normed_heads=normed,
        mlp=sum(inputs for inputs, outputs in others if outputs == shape.hidden),
        norms=shape.hidden * sum("Norm" in type(x).__name__ for x in layer.children()),
        convolved=sum(getattr(x, "in_channels", 0) for x in mixing),
        states=max((x.A_log[0].numel() for x in mixers if hasattr(x, "A_log")), default=0),
        has_experts=any(map(is_experts, layer.modules())),
        linears=sum(map(is_linear, layer.modules())),
    )


def _tokens(job: Job, choices: Choices) -> int:
    return max(choices.micro_batch_tokens, job.workload.longest)


def layer_input_bytes(job: Job, choices: Choices) -> int:
    return choices.recomputed_layers * _tokens(job, choices) * job.shape.hidden * choices.width


def activation_bytes(job: Job, choices: Choices) -> tuple[float, float]:
    """Return (bytes kept for the backward pass, the most that exist for a moment besides)."""
    shape, width, tokens = job.shape, choices.width, _tokens(job, choices)
    widths = _widths(shape)
    by_kind = {layer: tokens * _kept_per_token(job, choices, layer) for layer in set(widths)}
    kept = sum(by_kind[layer] for layer in widths[choices.recomputed_layers :])
    if job.recipe.method != "full":  # the zeros in the joined adapters and in their gradients
        kept += 0.6 * job.trained * width
    kept += 0 if choices.offload_activations else layer_input_bytes(job, choices)

    # The peak comes in the head or in the backward pass of a layer, whichever needs more.
    elements = 4 * shape.intermediate + (4 + 3 * shape.experts_per_token) * shape.hidden
    backward: float = tokens * width * elements
    backward += max(by_kind.values()) if choices.recomputed_layers >= len(widths) else 0
    if choices.share_prefixes and job.device == "gpu":
        backward += choices.micro_batch_keys * (shape.key_width + shape.query_width) * 2 * width
    if choices.int8:  # a product's sums in int32 and, on a GPU, the weights transposed
        backward += (tokens * 4 + shape.hidden) * 2 * shape.intermediate
    backward += 2 * dequantized_bytes(job.recipe, shape, width)  # gate and up are one product
    if choices.path == "general":
        head = tokens * shape.vocabulary * (2 * width + 12)
    else:
        chunk = min(tokens, choices.head_chunk)
        logit = 2 * width if job.device == "gpu" else 12
        head = chunk * shape.vocabulary * logit + tokens * shape.hidden * (4 + 4 * width)
    if choices.graphs:  # their memory is theirs alone, and their inputs and results have buffers
        return kept + width * (job.trained + 2 * tokens * shape.hidden), backward + head
    return kept, max(backward, head)


def _kept_keys(job: Job) -> float:
    """How many attention weights a query keeps, on average, with the padding of its tile."""
    work = job.workload
    prefix = work.shared_tokens / max(1, work.sequences - 1)
    own = (work.tokens / work.sequences + work.longest) / 2 - prefix
    share = min(1, max(0, KEYS_WITH_KEPT_WEIGHTS - prefix) / max(1, own))
    return share * (prefix + share * own / 2 + 80)


def _kept_per_token(job: Job, choices: Choices, layer: LayerWidths) -> float:
    """The bytes that one layer saves for the backward pass."""
    shape, width, lora = job.shape, choices.width, job.recipe.lora
    rank = 0 if job.recipe.method == "full" else lora.rank
    elements = layer.attention + layer.normed_heads + layer.linears * rank
    kept: float = 4 * shape.heads
    if layer.has_experts:
        chosen = shape.experts_per_token
        low = shape.experts * (max(1, rank // chosen) if rank else 0)
        elements += chosen * (3 * shape.expert_intermediate + shape.experts + low) + shape.hidden
    if choices.path == "fused":
        elements += layer.norms + 2 * layer.mlp
    else:
        elements += 4 * layer.mlp
        kept += (layer.norms + layer.normed_heads) * (4 + width)
    if rank and lora.dropout:
        elements += 2 * (6 * shape.hidden + shape.intermediate)
    slides = 0 < shape.window < job.workload.longest
    if choices.path == "general":  # attention weights, if it is eager
        kept += bool(layer.attention) * shape.heads * job.workload.longest * (4 + width)
    elif layer.attention and job.device == "cpu" and (width == 2 or slides):  # it attends by tiles
        kept += shape.heads * _kept_keys(job) * width

    if layer.states and choices.path == "fused":
        kept += (DELTA_RULE_ELEMENTS * width + DELTA_RULE_FP32_BYTES) * layer.convolved
    elif layer.convolved:  # these take whole sequences, shared prefixes again
        repeats = max(1, choices.micro_batch_keys / _tokens(job, choices))
        scan = max(RECURRENCE_BYTES, BYTES_PER_STATE * layer.states)
        each = scan if layer.states else CONVOLUTION_ELEMENTS * width
        kept += repeats * layer.convolved * each
    return kept + elements * width
