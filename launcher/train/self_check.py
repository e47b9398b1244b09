"""Before step 1, the fast path is compared with the model's own forward and backward pass."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from launcher.data import Sequence
from launcher.errors import LaunchError
from launcher.model.skeleton import decoder_of, layers_of
from launcher.model.traits import delta_net_of
from launcher.plan.batching import Group, in_order
from launcher.plan.job import Choices, ComputePath
from launcher.plan.path import compiles
from launcher.plan.planner import Plan, replan
from launcher.train.engine.ranks import Ranks
from launcher.train.layers import kernels
from launcher.train.layers.chunks import CHUNK
from launcher.train.layers.compiler import use_compiler
from launcher.train.layers.int8 import Int8Linear
from launcher.train.layers.packing import DoesNotPack, MicroBatch, micro_batch, send
from launcher.train.objective import Objective

Note = Callable[[str], None]
NEXT_PATH: dict[ComputePath, ComputePath] = {"fused": "packed", "packed": "general"}
# The relative differences that rounding can explain: through the whole model, and in one layer.
# With sharp attention, the stock model in bf16 is itself a sixth away from its fp32 result.
TOLERANCES = {"fp32": (1e-3, 1e-2), "bf16": (0.7, 0.2), "fp16": (0.5, 0.15), "int8": (0.5, 0.3)}
# In 16 bits, rounding sends some tokens to another expert.
LOOSER_FOR_EXPERTS = (0.7, 0.6)
# A norm amplifies the rounding of a delta rule's first outputs, which can lie near zero.
LOOSER_FOR_THE_DELTA_RULE = (0.7, 0.45)
CHECKED_TOKENS = 16
SLOW_DECAY = -6  # the logarithm of a rate at which a state outlasts several chunks
LARGEST_PROBE = 2**26  # elements


def settle_path(
    objective: Objective, plan: Plan, sample: Sequence, ranks: Ranks, note: Note
) -> Plan:
    """The plan on the fastest path that agrees with the model's own arithmetic."""
    use_compiler(compiles(plan.job))
    group = _short_examples(sample)
    objective.eval()
    while (path := plan.choices.path) != "general" or plan.choices.int8:
        try:
            _compare(objective, plan, group, ranks.device)
            reason = None
        except DoesNotPack as error:
            reason = str(error)
        if not ranks.any(reason is not None):
            break
        reason = reason or "a rank disagrees"
        if path == "general":
            raise LaunchError(
                f"train.precision: int8 rounds this model too coarsely: {reason}. Use bf16."
            )
        plan = replan(plan.job, NEXT_PATH[path])
        note(f"Using the {plan.choices.path} path for this model: {reason}.")
    objective.train()
    objective.follow(plan.choices)
    return plan


def _short_examples(sample: Sequence) -> Group:
    """Three sequences of real tokens, two of which begin alike."""
    ids = np.resize(sample.ids, 2 * CHECKED_TOKENS)
    first, second = ids[:CHECKED_TOKENS], ids[CHECKED_TOKENS:]
    branch = np.concatenate([first[: CHECKED_TOKENS // 2], second[: CHECKED_TOKENS // 4]])
    return [all_targets(ids) for ids in (first, branch, np.concatenate([first[:1], second[3:]]))]


def all_targets(ids: np.ndarray) -> Sequence:
    return Sequence(ids, np.arange(len(ids)) > 0)


def _compare(objective: Objective, plan: Plan, group: Group, device: torch.device) -> None:
    fast = replace(plan.choices, recomputed_layers=0)
    stock = replace(fast, path="general")
    group = in_order(group, fast.limits)
    batch, padded = (micro_batch(group, choices.limits, device) for choices in (fast, stock))
    windows: list[int | None] = []
    with _nonzero_adapters(objective):
        try:
            objective.current.windows = windows
            objective.follow(fast)
            hidden, results = _head_inputs(objective, batch), _layer_by_layer(objective, batch)
            if fast.path == "packed":
                _check_isolation(objective, batch)
            elif fast.path == "fused":
                _check_recurrence(objective, fast, device)
        except (TypeError, AttributeError, LookupError, ValueError, RuntimeError) as error:
            if isinstance(error, torch.OutOfMemoryError):
                raise
            cause = " ".join(str(error).split())[:300]
            raise DoesNotPack(f"the {fast.path} path fails on it ({cause})") from error
        finally:
            objective.current.windows = None
        objective.follow(stock)
        with _unrounded_inputs():
            true_hidden = _head_inputs(objective, padded)
            expected = _layer_by_layer(objective, padded)
            if windows and not any(windows):
                _check_window(objective, plan, padded, true_hidden)
    if fast.path != "general":
        _check_logits(objective, device)

    whole, each = _tolerances(fast)
    if plan.job.shape.experts and fast.precision != "fp32":
        whole, each = LOOSER_FOR_EXPERTS
    elif _first_delta_net(objective) and fast.precision != "fp32":
        whole, each = LOOSER_FOR_THE_DELTA_RULE

    def require(name: str, gap: Tensor, truth: Tensor, tolerance: float) -> None:
        if truth.isfinite().all() and not gap <= tolerance:
            raise DoesNotPack(f"on the {fast.path} path, {name} is off by {float(gap):.1e}")

    # The median, since a trained model amplifies the rounding of a few tokens many times over.
    gaps = (hidden - true_hidden).norm(dim=1) / true_hidden.norm(dim=1).clamp(min=1e-20)
    require("the last hidden state", gaps.median(), true_hidden, whole)
    for found, truths in zip(results, expected, strict=True):
        # Some gradients are zero but for rounding, as that of a key's bias is.
        floor = 0.01 * max((float(x.norm()) for x in truths.values()), default=0) + 1e-20
        for name, truth in truths.items():
            require(name, (found[name] - truth).norm() / truth.norm().clamp(min=floor), truth, each)


def _tolerances(choices: Choices) -> tuple[float, float]:
    return TOLERANCES["int8" if choices.int8 else choices.precision]


@contextmanager
def _nonzero_adapters(objective: Objective) -> Iterator[None]:
    """LoRA's B starts at zero, which would hide a wrong product with it and A's whole gradient."""
    adapters = objective.adapters
    if adapters is None or objective.choices.zero == 3:
        yield
        return
    start = adapters.detach().clone()
    random = torch.Generator(start.device).manual_seed(0)
    for name, matrix in objective.bank.views(adapters.data).items():
        if "lora_B" in name:
            matrix.normal_(std=0.1 * matrix.shape[1] ** -0.5, generator=random)
    try:
        yield
    finally:
        adapters.data.copy_(start)


@contextmanager
def _unrounded_inputs() -> Iterator[None]:
    Int8Linear.rounds_inputs = False
    try:
        yield
    finally:
        Int8Linear.rounds_inputs = True


def _at_targets(states: Tensor, batch: MicroBatch) -> Tensor:
    by_token = states.shape[:2] == batch.ids.shape
    flat = states.flatten(0, 1).flatten(1) if by_token else states.flatten(0, -2)
    return flat[batch.predictors].float()


def _loss_and_head_inputs(objective: Objective, batch: MicroBatch) -> tuple[Tensor, Tensor]:
    model, seen = objective.language_model, []
    if batch.layout is None:
        head = model.get_output_embeddings()
        hook = head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    else:
        hook = decoder_of(model).register_forward_hook(lambda *call: seen.append(call[2][0]))
    with hook:
        loss = objective(batch)
    if not seen:
        raise DoesNotPack("it does not call its head as a module")
    return loss, _at_targets(seen[0].detach(), batch)


@torch.no_grad()
def _head_inputs(objective: Objective, batch: MicroBatch) -> Tensor:
    return _loss_and_head_inputs(objective, batch)[1]


def _layer_by_layer(objective: Objective, batch: MicroBatch) -> list[dict[str, Tensor]]:
    """Each layer's output, and gradients, with every layer given the first one's input.

    Through all the layers in turn, 16-bit rounding alone can change a gradient by half.
    """
    first: list[Tensor] = []
    outputs: list[Tensor] = []

    def same_input(_: object, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        if inputs and not first:
            first.append(inputs[0].detach().requires_grad_())
        same_shape = inputs and inputs[0].shape == first[0].shape
        return (first[0].clone(), *inputs[1:]) if same_shape else inputs

    def record(_: object, __: object, output: Any) -> None:
        outputs.append(_at_targets(output if isinstance(output, Tensor) else output[0], batch))

    # Under stage 3, a backward pass would have to go through the engine.
    with ExitStack() as hooks, torch.set_grad_enabled(objective.choices.zero < 3):
        for layer in layers_of(objective.language_model):
            hooks.enter_context(layer.register_forward_pre_hook(same_input))
            hooks.enter_context(layer.register_forward_hook(record))
        loss, head_inputs = _loss_and_head_inputs(objective, batch)
    found = {f"the output of layer {n}": output.detach() for n, output in enumerate(outputs)}
    found["the head's input"] = head_inputs
    if not loss.requires_grad:
        return [found]
    random = torch.Generator(loss.device).manual_seed(0)
    for output in outputs:
        weights = torch.empty_like(output).normal_(generator=random)
        usual_norm = output.detach().norm(dim=1).median().clamp(min=1e-6)
        loss = loss + (weights * output).sum() / usual_norm
    return [found, _gradients(objective, loss)]


def _gradients(objective: Objective, loss: Tensor) -> dict[str, Tensor]:
    """By kind of matrix, so that a small one cannot hide behind the others."""
    if objective.adapters is not None:
        named = objective.bank.views(torch.autograd.grad(loss, objective.adapters)[0])
    else:  # the last layer's gradient includes the head's
        last = (layers_of(objective.language_model) or [objective])[-1].named_parameters()
        probes = {name: x for name, x in last if x.requires_grad and x.numel() <= LARGEST_PROBE}
        grads = torch.autograd.grad(loss, list(probes.values()), materialize_grads=True)
        named = dict(zip(probes, grads, strict=True))
    kinds = defaultdict(list)
    for name, grad in named.items():
        kind = ".".join(name.removesuffix(".default.weight").split(".")[-2:])
        kinds[f"the gradient of {kind}"].append(grad.flatten())
    return {kind: torch.cat(grads).float() for kind, grads in kinds.items()}


def _check_window(objective: Objective, plan: Plan, padded: MicroBatch, hidden: Tensor) -> None:
    """Short examples cannot show a window that the model applies only through its mask.

    Many configs state a window that their model ignores, so this tries whether a tiny one acts.
    """
    if not 0 < (window := plan.job.shape.window) < plan.job.workload.longest:
        return
    objective.config.sliding_window = 2
    try:
        narrowed = _head_inputs(objective, padded)
    finally:
        objective.config.sliding_window = window
    if not torch.allclose(narrowed, hidden, rtol=1e-2, atol=1e-3):
        raise DoesNotPack("its sliding window exists only as a mask")


def _check_isolation(objective: Objective, batch: MicroBatch) -> None:
    """The last sequence's gradient for any other token must be exactly zero, in any precision."""
    assert batch.layout
    if objective.choices.zero == 3:
        return
    embedded = []

    def watch(_: object, __: object, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()

    own = torch.from_numpy(batch.layout.paths[-1])
    last = replace(batch, predictors=batch.predictors[-2:], labels=batch.labels[-2:])
    with objective.language_model.get_input_embeddings().register_forward_hook(watch):
        loss = objective(last)
    if embedded:
        grad = torch.autograd.grad(loss, embedded[0])[0].flatten(0, -2).cpu()
        if grad.index_fill(0, own, 0).nan_to_num().any():
            raise DoesNotPack("one of its layers would let examples see each other")


def _first_delta_net(objective: Objective) -> Any:
    return next(filter(None, map(delta_net_of, layers_of(objective.language_model))), None)


def _check_recurrence(objective: Objective, fast: Choices, device: torch.device) -> None:
    """Short examples stay within a chunk, so one delta-rule layer gets a longer, branching pair."""
    if not (mixer := _first_delta_net(objective)):
        return
    ids = np.arange(2 * CHUNK + 9, dtype=np.int32)
    group = [all_targets(ids), all_targets(np.append(ids[: CHUNK + 9], ids[:CHUNK]))]
    layout = micro_batch(group, replace(fast.limits, share_prefixes=True), device).layout
    assert layout
    random = torch.Generator(device).manual_seed(0)
    paths = [send(path, device) for path in layout.paths]
    slots, width = torch.cat(paths), objective.config.hidden_size
    noise = torch.randn(2, 1, len(slots), width, generator=random, device=device)
    x, weights = noise.to(objective.dtype)
    x = x[:, : layout.tokens].requires_grad_()
    rates, mixer.A_log.data = mixer.A_log.data, torch.full_like(mixer.A_log, SLOW_DECAY)
    try:
        objective.enter(layout, objective.adapters)
        ours = mixer(hidden_states=x)[:, slots]
        objective.follow(replace(fast, path="general"))
        objective.enter(None, objective.adapters)
        stock = torch.cat([mixer(hidden_states=x[:, path]) for path in paths], 1)
        results = [(y.detach(), *torch.autograd.grad(y, x, weights)) for y in (ours, stock)]
    finally:
        mixer.A_log.data = rates
    for found, truth in zip(*results, strict=True):
        gap = (found - truth).float().norm() / truth.float().norm()
        if truth.isfinite().all() and not gap <= _tolerances(fast)[1]:
            raise DoesNotPack(f"its linear attention is off by {float(gap):.1e} on long examples")


@torch.no_grad()
def _check_logits(objective: Objective, device: torch.device) -> None:
    """A cap barely changes ordinary logits, so the model's own code is given extreme ones."""
    model, given, returned = objective.language_model, [], []

    def extreme(_: object, __: object, logits: Tensor) -> Tensor:
        given.append(torch.linspace(-300, 300, logits.shape[-1]).to(logits).expand_as(logits))
        return given[-1].clone()

    with (
        model.get_output_embeddings().register_forward_hook(extreme),
        model.register_forward_hook(lambda *call: returned.append(call[2].logits.float())),
    ):
        objective(micro_batch([], objective.choices.limits, device))
    ours = kernels.final_logits(given[0], *objective.logit_rule)
    if ours.shape != returned[0].shape or not torch.allclose(ours, returned[0], 0.02, 1e-3):
        raise DoesNotPack("it changes its logits in a way that the chunked head does not know")
