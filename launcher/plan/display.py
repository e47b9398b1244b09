"""A plan in words."""

from launcher.plan.planner import Plan, why_8bit
from launcher.report.terminal import console, size

PATHS = {
    "fused": "packed, with fused layers",
    "packed": "packed, with the model's own layers",
    "general": "the general path: the model's own forward on length-sorted batches",
}


def show_plan(plan: Plan) -> None:
    job, choices = plan.job, plan.choices
    hardware = job.hardware
    zero = f"ZeRO-{choices.zero}" + (", optimizer offloaded" if choices.offload else "")
    precision = choices.precision + (" with int8 frozen weights" if choices.int8 else "")
    recomputed = f"{choices.recomputed_layers} of {job.shape.layers} layers"
    lines = {
        "Training": f"{job.recipe.method}, {job.trained:,} trained of {job.shape.parameters:,} "
        f"parameters, {job.workload.steps:,} step(s)",
        "Engine": f"{job.world_size} {job.device.upper()} rank(s), {precision}, {zero}",
        "Optimizer": _optimizer(plan),
        "Batches": PATHS[choices.path] + (", prefixes shared" if choices.share_prefixes else ""),
        "Micro-batch": f"up to {max(choices.micro_batch_tokens, job.workload.longest):,} tokens, "
        f"about {plan.to_json()['gradient_accumulation']} per rank and step",
        "Recomputed": recomputed + (", inputs offloaded" if choices.offload_activations else ""),
    }
    if choices.graphs:
        lines["Batches"] += ", replayed as CUDA graphs"
    if hardware.gpus:
        lines["GPU memory"] = _memory(plan.device_memory, hardware.gpu_memory)
    else:
        lines["Per worker"] = _memory(plan.device_memory, None)
    lines["Host memory"] = _memory(plan.host_memory, hardware.host_memory)
    if hardware.gpus and choices.offload and job.fewest_micro_batches > 1:
        lines["Slow"] = (
            f"each micro-batch moves {size(4 * job.trained // job.world_size)} of gradients to "
            "the host and back. train.gradient_accumulation=auto trains the same, in fewer"
        )
    lines["Disk"] = f"{size(plan.disk_bytes)}, at {size(plan.checkpoint_bytes)} a checkpoint"
    console.print("Plan", style="bold")
    for label, text in lines.items():
        console.print(f"  {label:<12} {text}")


def _optimizer(plan: Plan) -> str:
    if plan.choices.optimizer == "adamw_8bit":
        return f"adamw_8bit: AdamW with 8-bit moments, {why_8bit(plan)}"
    return "adamw: exact AdamW, with fp32 moments"


def _memory(parts: dict[str, int], budget: int | None) -> str:
    total = size(sum(parts.values())) + (f" of {size(budget)}" if budget else "")
    rows = [f"\n{'':17}{name:<13}{size(count):>10}" for name, count in parts.items()]
    return total + "".join(rows if len(rows) > 1 else [])
