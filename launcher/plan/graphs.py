"""The padded sizes at which CUDA graphs are captured. Every micro-batch fits one of them."""

from dataclasses import dataclass
from math import ceil

from launcher.plan.job import Choices, Job
from launcher.plan.speed import micro_batch_count, own_tokens

MULTIPLE = 32  # tokens
USUAL_SIZES = 24


@dataclass(frozen=True)
class Capacity:
    """What a graph has room for. It is the same for each replay, as are all shapes."""

    tokens: int
    keys: int  # 0 where prefixes are not shared
    spans: int
    longest: int

    def holds(self, tokens: int, keys: int, spans: int, longest: int) -> bool:
        """The spare tokens form sequences of their own."""
        spare = self.tokens - tokens
        fits = spare >= 0 and spans + ceil(spare / self.longest) <= self.spans
        return fits and longest <= self.longest and keys + spare <= (self.keys or self.tokens)


def most_sequences(job: Job, tokens: int) -> int:
    """A graph's kernels pay a little for each empty span, so a micro-batch has a limit on them."""
    work, own = job.workload, job.workload.tokens - job.workload.shared_tokens
    return ceil(min(work.most_sequences, 2 * work.sequences * tokens / own))


def capacities(job: Job, choices: Choices) -> list[Capacity]:
    """From the smallest to the largest. They lie close together where most micro-batches do."""
    if not choices.graphs:
        return []
    longest = job.workload.longest
    most = max(choices.micro_batch_tokens, longest)
    low = min(most, own_tokens(job, choices) / micro_batch_count(job, choices)) * 0.6
    usual = [most * (low / most) ** (n / USUAL_SIZES) for n in range(USUAL_SIZES + 1)]
    sizes = sorted({ceil(size / MULTIPLE) * MULTIPLE for size in (*usual, low * 0.7, low / 3)})
    repeats = choices.micro_batch_keys / choices.micro_batch_tokens

    def capacity(before: int, size: int) -> Capacity:
        keys, spare = ceil(size * repeats), max(size - before, size / 4)
        if size == sizes[-1]:  # it takes whatever the others cannot
            keys, spare = size + max(choices.micro_batch_keys, longest), size
        spans = choices.micro_batch_sequences + ceil(spare / longest)
        spans = max(spans, 1 + ceil(size / longest))  # each is captured on little but padding
        return Capacity(size, keys * choices.share_prefixes, spans, min(longest, size))

    return list(map(capacity, [0, *sizes], sizes))
