"""Making the token cache, or finding that it is already made."""

import hashlib
import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from itertools import chain, islice
from pathlib import Path
from typing import Any

from launcher.data import shared_cache
from launcher.data.builder import CacheBuilder
from launcher.data.cache import NOTES, TOKENIZER, CacheWriter, Dataset, Sequence, open_data
from launcher.data.formats.rows import DataFile
from launcher.data.mixture import Mixture
from launcher.data.tokens.examples import ExampleMaker
from launcher.errors import LaunchError
from launcher.files import digest, whole_folder
from launcher.recipe.schema import DataSettings
from launcher.tokenizer import Tokenizer, template

DEFAULT_LENGTH = 2048  # for a model with no limit of its own, such as Mamba
PREVIEWED_ROWS = 1000  # at most, in search of the first usable ones


def length_limit(settings: DataSettings, context_length: int | None) -> int:
    if settings.max_length == "auto":
        return context_length or DEFAULT_LENGTH
    return min(settings.max_length, context_length or settings.max_length)


def prepare_data(
    settings: DataSettings,
    tokenizer: Tokenizer,
    *,
    context_length: int | None,
    seed: int,
    folder: Path,
    template_kwargs: Mapping[str, Any] | None = None,
) -> Dataset:
    """Put the cache in `folder`, whole or not at all. Data is tokenized only if it is new."""
    max_length, kwargs = length_limit(settings, context_length), dict(template_kwargs or {})
    mixture = Mixture(settings)
    key = _key(mixture, settings, tokenizer, [max_length, kwargs, settings.eval and seed])
    with suppress(LaunchError):
        if (cached := open_data(folder)).summary["key"] == key:
            return cached

    sources = "".join(tokenizer.chat_templates.values())
    mixture.left_out += [
        f"chat_template_kwargs.{name}: the template does not use it"
        for name in kwargs
        if name not in sources
    ]
    # A run keeps the date of its first launch, but a new run must not get an old one.
    shared_key = key[:32] + f".{date.today()}" * ("strftime_now" in sources)
    with whole_folder(folder) as draft:
        if not shared_cache.fetch(shared_key, draft):
            (draft / TOKENIZER).write_bytes(tokenizer.files["tokenizer.json"])
            maker = ExampleMaker(tokenizer, max_length, kwargs)
            with (
                CacheWriter(draft) as cache,
                (draft / NOTES).open("w", encoding="utf-8", errors="replace") as notes,
            ):
                builder = CacheBuilder(mixture, maker, cache, notes)
                builder.build(settings, seed, kwargs, {"key": key, "max_length": max_length})
            shared_cache.store(shared_key, draft)
        shutil.rmtree(folder, ignore_errors=True)
    return open_data(folder)


def first_examples(
    settings: DataSettings, tokenizer: Tokenizer, max_length: int, template_kwargs: dict[str, Any]
) -> Iterator[tuple[str, list[Sequence]]]:
    """The origins and sequences of the first rows, read one at a time and not cached."""
    mixture, maker = Mixture(settings), ExampleMaker(tokenizer, max_length, template_kwargs)
    for row in islice(chain.from_iterable(map(mixture.rows, mixture.train)), PREVIEWED_ROWS):
        for origin, sequences in maker.example(row).parts():
            yield origin, list(map(Sequence.of, sequences))


def _key(mixture: Mixture, settings: DataSettings, tokenizer: Tokenizer, others: list[Any]) -> str:
    """A hash of all that decides the cache's content, this package's own code included."""
    code = [*sorted(Path(__file__).parent.rglob("*.py")), Path(template.__file__)]
    inputs = [
        [(file.name, _checksum(file)) for file in mixture.files()],
        [len(part.files) for part in mixture.train],
        mixture.left_out,
        settings.model_dump(exclude={"shuffle", "max_length"}),
        [tokenizer.fingerprint, version("tokenizers"), *map(digest, code)],
        others,
    ]
    return hashlib.sha256(json.dumps(inputs).encode()).hexdigest()


def _checksum(file: DataFile) -> str:
    try:
        return digest(file.path)
    except OSError as error:
        raise LaunchError(f"{file.name}: cannot read it: {error.strerror}.") from None
