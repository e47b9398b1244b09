"""From a result that has left its run back to the model that it was trained from."""

from pathlib import Path

from launcher.errors import LaunchError
from launcher.files import digest
from launcher.hub import HUB_ID, SMALL_FILES, explain_hub_errors, locate
from launcher.model import adapter as adapters
from launcher.model.provenance import Provenance
from launcher.run.folder import RunFolder
from launcher.run.inputs import Origin

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # in order of preference


def base_of(adapter: Path) -> str:
    """The folder or Hub id of the model that an adapter outside a run belongs on."""
    base, original = str(adapters.find_base(adapter)), Provenance.read(adapter).model
    set_base = f"`{adapters.BASE_KEY}` in {adapter / adapters.CONFIG}"
    if original and (origin := Origin.of_result(adapter)):
        run = RunFolder.containing(Path(base))
        is_replaced = run and Path(base) == run.base and Origin.of_run(run) != origin
        if is_replaced or Path(base).resolve() == Path(original).resolve() or not _is_model(base):
            if model := unchanged(original, origin):
                return model
            cause = "is gone or has changed"
            if origin.starts_from_result:
                cause = "is the result of another run"
            raise LaunchError(
                f"{adapter}: the `base/` of its own run is gone or replaced, and the model that it "
                f"was trained from, {original}, {cause}. If the right base is elsewhere, set "
                f"{set_base} to it. `launch export RUN` writes a folder that needs no run."
            )
    if not _is_model(base):
        raise LaunchError(
            f"{adapter}: its base, {base}, is not a model folder on this machine. Set {set_base} "
            "to the model's folder or Hub id."
        )
    return _at_revision(base, adapters.read_options(adapter).get("revision"))


def unchanged(model: str, origin: Origin) -> str | None:
    """The folder or Hub id of a run's `model` as training found it. None if that cannot be had."""
    if origin.starts_from_result or not _is_model(model):
        return None
    for weights in (path for pattern in WEIGHT_FILES for path in Path(model).glob(pattern)):
        if weights.name in origin.files and digest(weights) != origin.files[weights.name]:
            return None
    return _at_revision(model, origin.revision)


def _is_model(name: str) -> bool:
    return Path(name, "config.json").is_file() or bool(HUB_ID.fullmatch(name))


def _at_revision(model: str, revision: str | None) -> str:
    """`model`, or else the folder of that revision if its Hub repository has moved on."""
    if not revision or Path(model).is_dir() or locate(model).folder.name == revision:
        return model
    with explain_hub_errors(model):
        from huggingface_hub import snapshot_download

        for weights in WEIGHT_FILES:
            wanted = [*SMALL_FILES, weights]
            folder = str(snapshot_download(model, revision=revision, allow_patterns=wanted))
            if any(Path(folder).glob(weights)):
                break
    return folder
