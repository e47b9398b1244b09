"""The embedding: every token has a row, and training can learn the rows that it needs."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from launcher.model.config import CONFIG, text_values
from launcher.model.headers import TensorInfo
from launcher.model.reading import Json, is_id
from launcher.preflight.draft import Draft
from launcher.preflight.findings import Check, Findings, Refused
from launcher.preflight.record import Record
from launcher.preflight.tables import EMBEDDING, HEAD, PER_LAYER, find_table, is_readable, read_rows

MOST_WITHOUT_ROWS = 16  # with more ordinary tokens than this, it is another model's tokenizer
SAMPLE = 512
BLANK = 1e-3  # of the median row's norm
COPIED = 0.05  # likewise; SmolLM2's chat markers are 0.02 apart untrained, and 0.13 trained
NOISE = 0.1  # of the standard deviation of trained rows


@dataclass(frozen=True)
class Table:
    """A tensor with a row per token, and a sample of its trained rows."""

    tensor: TensorInfo
    sample_rows: tuple[int, ...]

    @cached_property
    def sample(self) -> np.ndarray:
        rows = read_rows(self.tensor, self.sample_rows)
        return rows[_norms(rows) > 0]

    @cached_property
    def typical(self) -> float:
        return float(np.median(_norms(self.sample))) if len(self.sample) else 0.0

    def blank(self, rows: list[int]) -> set[int]:
        found: set[int] = set()
        for start in range(0, len(rows), SAMPLE):
            chunk = rows[start : start + SAMPLE]
            norms = _norms(read_rows(self.tensor, chunk))
            found.update(np.array(chunk)[norms < BLANK * self.typical].tolist())
        return found

    def copied(self, rows: list[int], others: list[int]) -> set[int]:
        """The `rows` that nearly equal one of `others`, as untrained rows do after resizing."""
        values = read_rows(self.tensor, others)
        near = COPIED * self.typical
        return {
            row
            for row, own in zip(rows, read_rows(self.tensor, rows), strict=True)
            if (_norms(values, own)[np.array(others) != row] < near).any()
        }

    def initial(self, row: int, like: int | None) -> np.ndarray:
        """The mean of the trained rows or the row `like`, with a little noise that `row` seeds."""
        width = self.sample.shape[1]
        centre = self.sample.mean(0) if len(self.sample) else np.zeros(width)
        if like is not None:
            centre = read_rows(self.tensor, [like])[0]
        spread = self.sample.std(0) if len(self.sample) > 1 else 0.02
        return centre + NOISE * spread * np.random.default_rng(row).standard_normal(width)


def _norms(rows: np.ndarray, origin: np.ndarray | float = 0.0) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.linalg.norm(rows - origin, axis=1), nan=0, posinf=0)


@dataclass(frozen=True)
class EmbeddingPlan:
    stored: int  # rows in the source
    count: int  # rows in the result
    tables: Mapping[str, Table]
    fresh: Mapping[str, frozenset[int]]  # per table, the rows to initialise
    untrained: frozenset[int]  # rows that no training has reached, needed or not
    to_train: frozenset[int]

    def needing(self, ids: Collection[int], draft: Draft) -> "EmbeddingPlan":
        """This plan, extended to initialise and train those of `ids` that are untrained."""
        unseen = sorted(id_ for id_ in set(ids) - self.untrained if id_ < self.stored)
        matrices = {name: t for name, t in self.tables.items() if len(t.tensor.shape) == 2}
        blank = {name: table.blank(unseen) for name, table in matrices.items()}
        if not all(draft.id_of("bos_token") in rows for rows in blank.values()):
            for found in blank.values():  # a model can be pretrained on a blank BOS
                found.discard(draft.id_of("bos_token"))
        untrained = self.untrained.union(*blank.values())

        added = sorted(t["id"] for t in draft.added.values() if t["id"] < self.stored)
        others = [*added[-SAMPLE // 2 :], *range(draft.end, self.stored)[-16:]]
        suspects = sorted(set(unseen).intersection(added) - untrained)[:SAMPLE]
        copied = set().union(*(t.copied(suspects, others) for t in matrices.values() if suspects))
        doubtful = (copied | draft.chosen_ids) - untrained
        to_train = (untrained | doubtful).intersection(ids) - self.to_train
        findings = draft.findings
        for rows, report, message in (
            (to_train - doubtful, findings.repair, "Needed tokens have no trained rows"),
            (to_train & doubtful, findings.note, "Rows that may be untrained will be trained"),
        ):
            if rows:
                names = ", ".join(repr(draft.text_of(row)) for row in sorted(rows)[:5])
                more = f" and {len(rows) - 5:,} more" if len(rows) > 5 else ""
                file = next(iter(self.tables.values())).tensor.file.name
                change = {"train": sorted(rows)}
                report(Check.UNTRAINED_ROWS, file, f"{message}: {names}{more}.", None, change)
        fresh = {name: rows | blank.get(name, set()) for name, rows in self.fresh.items()}
        return replace(self, fresh=fresh, untrained=untrained, to_train=self.to_train | to_train)

    def shapes(self, tensors: Mapping[str, TensorInfo]) -> dict[str, tuple[int, ...]]:
        """The tensors' shapes once the tables have grown."""
        return {
            name: (self.count, *tensor.shape[1:]) if name in self.tables else tensor.shape
            for name, tensor in tensors.items()
        }

    def edits(self, draft: Draft) -> dict[str, dict[int, np.ndarray]]:
        """The new rows' values. An end-of-turn token starts near EOS, which has the same job."""
        eos = draft.id_of("eos_token")
        like = dict.fromkeys(draft.turn_end_ids, None if eos in self.untrained else eos)
        return {
            name: {row: self.tables[name].initial(row, like.get(row)) for row in sorted(rows)}
            for name, rows in self.fresh.items()
            if rows
        }


def check_same_model(draft: Draft, rows: int, where: str) -> None:
    """Refuse a tokenizer with so many more tokens than `rows` that it is another model's."""
    beyond = [text for text, id_ in draft.ids.items() if id_ >= rows and text not in draft.added]
    if len(beyond) > MOST_WITHOUT_ROWS:
        message = (
            f"{len(beyond):,} of its ordinary tokens lie past the {rows:,} rows of {where}, so it "
            "belongs to another model. Use this model's own tokenizer."
        )
        raise Refused(Check.FOREIGN_VOCABULARY, draft.vocabulary.origin, message)


def described_rows(config: Any) -> int | None:
    rows = getattr(config.get_text_config(), "vocab_size", None)
    return rows if is_id(rows) else None


def check_rows(
    values: Json,
    config: Any,
    tensors: Mapping[str, TensorInfo],
    entry: str,
    draft: Draft,
    record: Record,
) -> EmbeddingPlan:
    names = _table_names(tensors, entry, draft.findings)
    declared = described_rows(config)
    stored = tensors[names[0]].shape[0] if names else declared or draft.end
    check_same_model(draft, stored, "the embedding" if names else CONFIG)
    _check_spare_rows(values, draft, stored)
    count = max(stored, draft.end)
    if declared and declared != stored:
        message = "vocab_size is not the number of rows in the embedding."
        draft.findings.repair(Check.VOCABULARY_SIZE, CONFIG, message, declared, stored)
    if count > stored:
        message = f"From {draft.text_of(stored)!r} on, the tokens have no rows."
        draft.findings.repair(Check.VOCABULARY_SIZE, entry, message, stored, count)
    if declared not in (None, count):
        text_values(values)["vocab_size"] = count
        if "vocab_size" in values:
            values["vocab_size"] = count
    if count > stored and any(map(PER_LAYER.search, names)):
        text_values(values)["vocab_size_per_layer_input"] = count

    fresh = frozenset({*draft.new_ids, *range(stored, count)})
    untrained = fresh | {row for row in record.untrained_rows if row < count}
    to_train = frozenset(row for row in record.rows_to_train if row < count)
    if not names or not all(is_readable(tensors[name]) for name in names):
        if tensors and fresh:
            message = (
                "New tokens need rows, and the embedding is quantized or cannot be found. "
                "Use only tokens and template markers that the model has."
            )
            raise Refused(Check.VOCABULARY_SIZE, entry, message)
        return EmbeddingPlan(
            stored, count, {}, {}, untrained, to_train | (fresh & draft.needed_ids)
        )

    # Sample only ordinary tokens, so that a run gets the same rows after `launch repair`.
    ordinary = min(stored, len(draft.spec["model"]["vocab"]))
    skipped = untrained | {token["id"] for token in draft.added.values()}
    spaced = np.linspace(0, ordinary - 1, min(SAMPLE, ordinary)).astype(int).tolist()
    tables = {n: Table(tensors[n], tuple(r for r in spaced if r not in skipped)) for n in names}
    if not tables[names[0]].typical:
        message = "The embedding is all zeros, as in a download that was never filled in."
        draft.findings.note(Check.DAMAGED_WEIGHTS, tensors[names[0]].file.name, message)
    plan = EmbeddingPlan(stored, count, tables, dict.fromkeys(names, fresh), untrained, to_train)
    return plan.needing(draft.needed_ids, draft)


def _check_spare_rows(config: Json, draft: Draft, rows: int) -> None:
    if draft.end >= 0.75 * rows or rows - draft.end <= 1024:
        return
    message = f"It has {draft.end:,} tokens for the embedding's {rows:,} rows."
    eos = text_values(config).get("eos_token_id")
    if type(eos) is int and draft.end <= eos < rows:
        message += f" The model's EOS, {eos}, is not among them. Use this model's own tokenizer."
        raise Refused(Check.FOREIGN_VOCABULARY, draft.vocabulary.origin, message)
    message += " Make sure that it is this model's own."
    draft.findings.note(Check.FOREIGN_VOCABULARY, draft.vocabulary.origin, message)


def _table_names(tensors: Mapping[str, TensorInfo], entry: str, findings: Findings) -> list[str]:
    """The embedding, then any other tensors that have a row for each of its tokens."""
    embedding, head = find_table(tensors, EMBEDDING), find_table(tensors, HEAD)
    if embedding is None:
        if tensors and (not head or any("emb" in name or "wte" in name for name in tensors)):
            message = "The embedding has an unfamiliar name, so its rows are not checked."
            findings.note(Check.VOCABULARY_SIZE, entry, message)
            return []
        return [head] if head else []  # tied weights may be stored as the head alone
    rows = tensors[embedding].shape[0]
    if head and tensors[head].shape[0] != rows:  # `check_tensors` says whether the model allows it
        return []
    bias = (head or "lm_head.weight").removesuffix("weight") + "bias"
    others = [name for name in (bias, find_table(tensors, PER_LAYER)) if name and name in tensors]
    return [
        embedding,
        *filter(None, [head]),
        *(n for n in others if tensors[n].shape[:1] == (rows,)),
    ]
