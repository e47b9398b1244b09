"""Finding a model on this machine or on the Hub, with a remedy for each way that can fail."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

from launcher.errors import LaunchError
from launcher.imports import limit_hub_timeouts

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
LICENSES = ("LICENSE*", "NOTICE*", "USE_POLICY*")
SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "merges.txt", "*.py", *LICENSES)


class Unavailable(LaunchError):
    """A folder or a Hub repository cannot be had."""

    def __init__(self, name: str, reason: str) -> None:
        super().__init__(f"{name}: {reason}")
        self.name, self.reason = name, reason


@contextmanager
def explain_hub_errors(repository: str, kind: str = "model") -> Iterator[None]:
    """Turn a failed Hub request into a LaunchError. `kind` is `model` or `dataset`."""
    limit_hub_timeouts()  # for callers of the Python API
    from huggingface_hub import errors

    try:
        yield
    except (OSError, RuntimeError, errors.HTTPError, errors.HFValidationError) as error:
        raise Unavailable(repository, _why(error, repository, kind)) from None


def _why(error: BaseException, repository: str, kind: str) -> str:
    """The library's own message is never shown, because it can hold a signed URL."""
    from huggingface_hub import constants, errors, get_token

    if isinstance(error, errors.LocalEntryNotFoundError) and error.__cause__:
        error = error.__cause__
    log_in = "run `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        page = f"https://huggingface.co/{'datasets/' if kind == 'dataset' else ''}{repository}"
        return f"This {kind} is gated. Accept its terms at {page}, then {log_in}."
    if isinstance(error, errors.HFValidationError):
        return "It is neither on this machine nor a valid Hub id. Check the spelling."
    if isinstance(error, errors.HfHubHTTPError):
        status = error.response.status_code
        if status == 401 and get_token():
            return f"The Hub rejected your token. To reach a private {kind}, {log_in} anew."
        if status in (401, 403):
            return (
                f"It is not on this machine, and on the Hub it is private or does not exist. "
                f"Check the spelling; if it is private, {log_in} with an account that has access."
            )
        if status == 404:
            return f"It was not found, on this machine or as a Hub {kind}. Check the spelling."
        return f"The Hub answered with status {status}. Try again later."
    if isinstance(error, RuntimeError) or "xet" in str(error).lower():
        return _why_xet_failed(str(error), log_in)
    if constants.HF_HUB_OFFLINE:
        return "It is not in the cache, and HF_HUB_OFFLINE is set. Unset that, or name a folder."
    if isinstance(error, OSError) and error.strerror and not isinstance(error, ConnectionError):
        return f"The download failed: {error.strerror}. Check the disk under HF_HOME."
    return (
        "It is not in the cache, and the Hub cannot be reached: this machine seems to be offline. "
        "Check the network, or download it elsewhere and name the folder."
    )


def _why_xet_failed(text: str, log_in: str) -> str:
    """The Hub's Xet client, which fetches large files, reports the cause only as text."""
    if "No space left" in text or "quota exceeded" in text:
        return "The download failed, because the disk is full. Free some space under HF_HOME."
    found = re.search(r"\b[45]\d\d\b(?= [A-Z])", re.sub(r"\w+://\S+", "", text))
    cause = f"The Hub's storage answered with status {found[0]}." if found else "A download failed."
    remedy = (
        f"To renew your access, {log_in}"
        if found and found[0] in ("401", "403")
        else "Try again later"
    )
    return f"{cause} {remedy}, or set HF_HUB_DISABLE_XET=1 to download over plain HTTP."


@dataclass(frozen=True)
class Location:
    folder: Path
    repository: str | None = None
    listing: tuple[str, ...] = ()  # the repository's files; empty when the cache is all there is

    def download(self, names: list[str]) -> None:
        from concurrent.futures import ThreadPoolExecutor

        from huggingface_hub import hf_hub_download

        def fetch(name: str) -> None:
            hf_hub_download(str(self.repository), name, revision=self.folder.name)

        with explain_hub_errors(str(self.repository)), ThreadPoolExecutor(8) as pool:
            list(pool.map(fetch, names))


def is_cached_blob(path: Path) -> bool:
    """Whether this is a file of the Hub's cache, which is named by its hash and never rewritten."""
    return "blobs" in path.parts[-3:-1] and bool(re.fullmatch(r"[0-9a-f]{40,64}", path.name))


def locate(model: str) -> Location:
    """A local folder as it is, or a Hub repository's small files in the cache."""
    path = Path(model).expanduser()
    if model and path.is_dir():
        return Location(path)
    if path.is_file():
        raise Unavailable(model, "It is a file. Name the model's folder.")
    if not HUB_ID.fullmatch(model):
        raise Unavailable(model, "There is no such folder. Check the path.")
    with explain_hub_errors(model):
        return _from_hub(model)


def _from_hub(repository: str) -> Location:
    from huggingface_hub import errors, hf_hub_download, model_info, try_to_load_from_cache

    try:
        info = model_info(repository, timeout=20)
    except (OSError, errors.HTTPError):
        for name in ("config.json", "tokenizer_config.json"):
            if isinstance(cached := try_to_load_from_cache(repository, name), str):
                return Location(Path(cached).parent, repository)
        raise
    listing = tuple(sibling.rfilename for sibling in info.siblings or [])
    small = [
        name
        for name in listing
        if name.rpartition("/")[0] in ("", "additional_chat_templates")
        and any(fnmatch(name, pattern) for pattern in SMALL_FILES)
    ]
    first = min((name for name in small if "/" not in name), key="config.json".__ne__, default=None)
    if first is None:
        message = "It holds no config.json and no tokenizer. Name a transformers model."
        raise Unavailable(repository, message)
    # Asking by branch records its commit in the cache, where an offline run looks for it.
    location = Location(Path(hf_hub_download(repository, first)).parent, repository, listing)
    location.download([name for name in small if not (location.folder / name).exists()])
    return location
