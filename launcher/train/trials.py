"""What is tried before step 1: the fast path against the stock forward, and the heaviest batch."""

import gc
import resource
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from launcher.data import Sequence
from launcher.plan.job import Choices, Path
from launcher.plan.path import has_dropout
from launcher.plan.planner import Plan, replan
from launcher.plan.split import Group, in_order
from launcher.train.engine.ranks import Ranks
from launcher.train.layers.attention import DoesNotPack
from launcher.train.layers.packing import micro_batch
from launcher.train.objective import Objective

Note = Callable[[str], None]
NEXT_PATH: dict[Path, Path] = {"fused": "packed", "packed": "general"}
# Relative differences in the loss and in a gradient that rounding alone can explain.
TOLERANCES = {"fp32": (1e-4, 1e-2), "bf16": (2e-2, 0.35), "fp16": (1e-2, 0.2)}
CHECKED_TOKENS = 16
TIGHTER = 0.9


def settle_path(
    objective: Objective, plan: Plan, sample: Sequence, ranks: Ranks, note: Note
) -> Plan:
    """The plan on the fastest path that agrees with the model's own forward."""
    plan = _with_default_dropout(objective, plan)
    group = _short_examples(sample)
    objective.eval()
    while (path := plan.choices.path) != "general":
        try:
            _compare(objective, plan, group, ranks.device)
            reason = None
        except DoesNotPack as error:
            reason = str(error)
        if not ranks.any(reason is not None):
            break
        plan = replan(plan.job, NEXT_PATH[path])
        note(f"Using the {plan.choices.path} path for this model: {reason or 'a rank disagrees'}.")
    objective.train()
    objective.follow(plan.choices)
    return plan


def _with_default_dropout(objective: Objective, plan: Plan) -> Plan:
    """The plan saw config.json alone, which may leave a rate to its class's default."""
    shape = plan.job.shape
    loaded = objective.language_model.config.get_text_config().to_dict()
    job = replace(plan.job, shape=replace(shape, config=loaded | shape.config))
    return replan(job) if has_dropout(job) and not has_dropout(plan.job) else plan


def _short_examples(sample: Sequence) -> Group:
    """Three sequences of real tokens, two of which begin alike."""
    ids = np.resize(sample.ids, 2 * CHECKED_TOKENS)
    first, second = ids[:CHECKED_TOKENS], ids[CHECKED_TOKENS:]
    branch = np.concatenate([first[: CHECKED_TOKENS // 2], second[: CHECKED_TOKENS // 4]])
    return [_all_targets(ids) for ids in (first, branch, np.concatenate([first[:1], second[3:]]))]


def _all_targets(ids: np.ndarray) -> Sequence:
    return Sequence(ids, np.arange(len(ids)) > 0)


def _compare(objective: Objective, plan: Plan, group: Group, device: torch.device) -> None:
    fast = replace(plan.choices, recomputed_layers=0)
    stock = replace(fast, path="general")
    windows: list[int | None] = []
    try:
        results = _loss_and_gradient(objective, fast, group, device, windows)
    except (TypeError, AttributeError, KeyError, ValueError, IndexError) as error:
        raise DoesNotPack(f"its forward takes no packed batch ({error})") from error
    if fast.path == "packed":
        _check_layers(objective, windows, plan.job.workload.longest)
    expected = _loss_and_gradient(objective, stock, group, device, None)
    # Under stage 3 there is a loss only.
    for result, truth, tolerance in zip(
        results, expected, TOLERANCES[fast.precision], strict=False
    ):
        gap = float((result - truth).norm() / truth.norm().clamp(min=1e-20))
        if truth.isfinite().all() and not gap <= tolerance:
            raise DoesNotPack(f"the {fast.path} path differs from its own forward by {gap:.1e}")


def _check_layers(objective: Objective, windows: list[int | None], longest: int) -> None:
    """What short examples cannot show: layers that mix tokens some other way, and long masks."""
    config = objective.language_model.config.get_text_config()
    kinds = set(getattr(config, "layer_types", None) or ["full_attention"])
    if len(windows) != config.num_hidden_layers or kinds - {"full_attention", "sliding_attention"}:
        raise DoesNotPack("not all of its layers use plain attention")
    slides = "sliding_attention" in kinds or not getattr(config, "layer_types", None)
    window = getattr(config, "sliding_window", None) if slides else None
    if window and window < longest and not any(windows):
        raise DoesNotPack("its sliding window exists only as a mask")


def _loss_and_gradient(
    objective: Objective,
    choices: Choices,
    group: Group,
    device: torch.device,
    windows: list[int | None] | None,
) -> list[Tensor]:
    objective.follow(choices)
    batch = micro_batch(in_order(group, choices.limits), choices.limits, device)
    if choices.zero == 3:  # a backward pass would have to go through the engine
        with torch.no_grad():
            return [objective(batch, windows_seen=windows)]
    loss = objective(batch, windows_seen=windows)
    # The first layer's gradient has passed through all the others.
    probes = [objective.adapters]
    if objective.adapters is None:
        probes = [p for p in (objective.layers or [objective])[0].parameters() if p.requires_grad]
    grads = torch.autograd.grad(loss, probes[:4], materialize_grads=True)  # type: ignore[arg-type]
    return [loss.detach(), torch.cat([grad.float().flatten() for grad in grads])]


def heaviest_group(plan: Plan) -> Group:
    """A micro-batch at every limit of the plan, with every token a target."""
    choices, longest = plan.choices, plan.job.workload.longest
    random = np.random.default_rng(0)

    def tokens(count: int) -> np.ndarray:
        return random.integers(plan.job.shape.vocabulary, size=count, dtype=np.int32)

    first = tokens(longest)
    group = [first]
    room, keys = (
        limit - longest for limit in (choices.micro_batch_tokens, choices.micro_batch_keys)
    )
    while room > 1 and (choices.path != "general" or room >= longest):
        own = max(2, min(room, longest * room // keys if choices.share_prefixes else longest))
        shared = min(longest, keys) - own if choices.share_prefixes else 0
        group.append(np.concatenate([first[: max(0, shared)], tokens(own)]))
        room, keys = room - own, max(1, keys - len(group[-1]))
    return [_all_targets(ids) for ids in group]


def needs_trial(plan: Plan) -> bool:
    """On a CPU a trial is slow, and shows nothing where memory is ample."""
    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    if plan.job.device == "gpu" or any(limit != resource.RLIM_INFINITY for limit in limits):
        return True
    # Past free memory or a cgroup's limit the kernel kills, and does so early with a trial.
    room = plan.job.hardware.host_memory
    stated = plan.job.recipe.run.host_memory != "auto"
    return not stated and room is not None and sum(plan.host_memory.values()) > 0.9 * room


def settle_memory(objective: Objective, plan: Plan, ranks: Ranks, note: Note) -> Plan:
    """Tighten the plan until every rank gets through its heaviest micro-batch."""
    while ranks.any(needs_trial(plan) and not _survives(objective, plan, ranks.device)):
        parts = plan.device_memory
        fixed = parts["weights"] + parts["reserve"]
        note("Memory ran out on the heaviest micro-batch. Tightening the plan.")
        plan = replan(plan.job, plan.choices.path, below=fixed + TIGHTER * (plan.peak - fixed))
        objective.follow(plan.choices)
    return plan


def _survives(objective: Objective, plan: Plan, device: torch.device) -> bool:
    """It runs before the engine exists, so no rank waits on another that has failed."""
    trained = [parameter for parameter in objective.parameters() if parameter.requires_grad]
    hooks = [p.register_post_accumulate_grad_hook(_drop_gradient) for p in trained]
    parts = plan.device_memory
    try:
        engine_bytes = parts["gradients"] + parts["optimizer"] + parts["ZeRO buffers"] // 2
        ballast = torch.empty(engine_bytes, dtype=torch.uint8, device=device)
        objective(micro_batch(heaviest_group(plan), plan.choices.limits, device)).backward()
        del ballast
        return True
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
        return False
    finally:
        for hook in hooks:
            hook.remove()
        gc.collect()


def _drop_gradient(parameter: Tensor) -> None:
    parameter.grad = None


def is_out_of_memory(error: BaseException) -> bool:
    signs = ("can't allocate memory", "could not create a primitive", "ALLOC_FAILED", "bad_alloc")
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(sign in str(error) for sign in signs)
