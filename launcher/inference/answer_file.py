"""`launch generate`: a line of JSON for each row, in a file that a stopped job carries on with."""

import fcntl
import json
import os
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import xxhash

from launcher.data import Prompting, read_prompts
from launcher.errors import LaunchError
from launcher.inference.progress import counting
from launcher.inference.result import Result
from launcher.inference.sampling import Sampling
from launcher.report.terminal import console


def write_answers(
    result: Result, data: str, prompting: Prompting, out: Path, sampling: Sampling
) -> None:
    # All rows are read first, so that a bad one is reported before any time is spent.
    prompts = [
        (prompt.origin, array("i", prompt.ids))
        for prompt in read_prompts(data, result.tokenizer, prompting)
    ]
    with _continued(out, _job_id(result, prompts, sampling)) as (file, done):
        from launcher.inference.generation import Generator  # after the checks: it imports torch

        if done:
            console.print(f"{out} has {done:,} of {len(prompts):,} answers. Carrying on.")
        generator, left = Generator(result), prompts[done:]
        cut, skipped = 0, []
        with counting("Answering", len(prompts), done) as advance:
            answers = generator.answers((ids.tolist() for _, ids in left), sampling, advance)
            for (origin, _), answer in zip(left, answers, strict=True):
                text = generator.text(answer) if answer.limit > 0 else None
                line = {"answer": text, "finished": answer.finished, "origin": origin}
                file.write(json.dumps(line, ensure_ascii=False).encode(errors="replace") + b"\n")
                file.flush()
                cut += text is not None and not answer.finished
                skipped += [origin] * (text is None)
    console.print(f"Wrote {len(left):,} answers to {out}.")
    if cut:
        console.print(f"{cut:,} were cut off by --max-tokens or the end of the context.")
    if skipped:
        console.print(
            f"{len(skipped):,} rows, such as {skipped[0]}, are empty or fill the model's context. "
            "Their `answer` is null."
        )


def _job_id(result: Result, prompts: list[tuple[str, "array[int]"]], sampling: Sampling) -> str:
    """A hash of all that decides the answers. Weight files count by their size and time."""
    weights = sorted((result.adapter or result.base).glob("*.safetensors"))
    stamps = [(status.st_size, status.st_mtime_ns) for status in map(os.stat, weights)]
    digest = xxhash.xxh3_128(ascii((stamps, result.stop_ids, sampling)).encode())
    for origin, ids in prompts:
        digest.update(ascii((origin, len(ids))).encode() + ids.tobytes())
    return digest.hexdigest()


@contextmanager
def _continued(out: Path, job_id: str) -> Iterator[tuple[BinaryIO, int]]:
    """The open file, and how many answers it has. A hidden file marks it while it is unfinished."""
    marker = out.with_name(f".{out.name}.unfinished")
    try:
        is_ours = marker.is_file() and marker.read_text() == job_id
        if out.exists() and not is_ours and (not out.is_file() or out.stat().st_size):
            raise LaunchError(
                f"{out} already exists, and is no unfinished job of this model, data and options. "
                "Delete it, or choose another --out."
            )
        out.parent.mkdir(parents=True, exist_ok=True)
        with out.open("a+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            marker.write_text(job_id)
            file.seek(0)
            lengths = [len(line) for line in file if line.endswith(b"\n")]
            file.truncate(sum(lengths))  # a kill may have cut the last line short
            try:
                yield file, len(lengths)
            except KeyboardInterrupt:
                console.print(f"Stopped. {out} keeps its answers, and this command carries on.")
                raise
        marker.unlink()
    except BlockingIOError:
        raise LaunchError(f"{out}: another job is writing it. Choose another --out.") from None
    except OSError as error:
        raise LaunchError(
            f"{error.filename or out}: {error.strerror}. Fix that, and run this command again."
        ) from error
