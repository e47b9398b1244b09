"""What is tried before step 1: the heaviest micro-batch, and capturing CUDA graphs."""

import gc
import resource
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from launcher.plan.batching import Group
from launcher.plan.graphs import capacities
from launcher.plan.planner import Plan, replan
from launcher.train.engine.ranks import Ranks
from launcher.train.layers.graphs import Graphs
from launcher.train.layers.packing import padded_to
from launcher.train.objective import Objective
from launcher.train.self_check import Note, all_targets

TIGHTER = 0.9
GRAPH_TOLERANCE = 0.1  # a replay differs only in the order of the backward pass's sums
# From torch's CPU allocator, oneDNN, cuBLAS, C++, and the CUDA runtime, its driver and Triton.
OUT_OF_MEMORY = (
    "can't allocate memory",
    "could not create a primitive",
    "alloc_failed",
    "bad_alloc",
    "out of memory",
    "out_of_memory",
)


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
    return [all_targets(ids) for ids in group[: choices.micro_batch_sequences or None]]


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
        objective(objective.micro_batch(heaviest_group(plan), device)).backward()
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
    known = isinstance(error, torch.OutOfMemoryError | MemoryError)
    return known or any(sign in str(error).lower() for sign in OUT_OF_MEMORY)


def capture_graphs(objective: Objective, plan: Plan, device: torch.device, note: Note) -> Plan:
    """The plan, without CUDA graphs if they do not work here. Ranks need not agree on that."""
    if not plan.choices.graphs:
        return plan
    try:
        reason = _capture(objective, plan, device)
    except Exception as error:  # noqa: BLE001 (the same layers have passed the trial without them)
        reason = f"{type(error).__name__}: {error}".splitlines()[0]
    if not reason:
        return plan
    objective.graphs = None
    gc.collect()
    note(f"Not using CUDA graphs: {reason}")
    return replace(plan, choices=replace(plan.choices, graphs=False))


def _capture(objective: Objective, plan: Plan, device: torch.device) -> str | None:
    """Returns what is wrong with the graphs, if anything."""
    assert objective.adapters is not None
    sizes, sample = capacities(plan.job, plan.choices), objective.micro_batch([], device)
    embedded = objective.language_model.get_input_embeddings()(sample.ids)
    shape = sizes[-1].tokens, embedded.shape[-1]
    buffers = [
        objective.adapters.detach().to(objective.dtype, copy=True).requires_grad_(),
        embedded.new_zeros(shape, requires_grad=embedded.requires_grad),
        embedded.new_zeros(shape),
    ]
    del embedded
    # Two short sequences that begin alike, so that most of the smallest graph is padding.
    most_sequences = plan.choices.micro_batch_sequences
    ids = np.arange(min(24, plan.job.workload.longest), dtype=np.int32)
    group = [all_targets(ids), all_targets(np.append(ids[:2], ids[:2] + 1)[: len(ids)])]
    batch = padded_to(objective.micro_batch(group[:most_sequences], device), sizes)
    expected = torch.autograd.grad(objective(batch), objective.adapters)[0]
    objective.graphs = Graphs(objective.decode, sample, buffers, sizes)
    gap = (torch.autograd.grad(objective(batch), objective.adapters)[0] - expected).norm()
    if not gap <= GRAPH_TOLERANCE * expected.norm():
        return "they change the gradient"
    del expected
    return None if _survives(objective, plan, device) else "they take too much memory"
