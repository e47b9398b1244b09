"""From a result that has left its run back to the model that it was trained from."""

from pathlib import Path

from launcher.errors import LaunchError
from launcher.hub import HUB_ID, SMALL_FILES, explain_hub_errors, locate
from launcher.model import adapter as adapters
from launcher.model.provenance import Provenance
from launcher.run.folder import RunFolder
from launcher.run.inputs import Origin

WEIGHT_FILES = ("model*.safetensors", "pytorch_model*.bin")  # only the first that exists is fetched


def base_of(adapter: Path) -> str:
    """The folder or Hub id of the model that an adapter outside a run belongs on."""
    base, original = str(adapters.find_base(adapter)), Provenance.read(adapter).model
    revision = adapters.read_options(adapter).get("revision")
    if original and (origin := Origin.of_result(adapter)):
        run = RunFolder.containing(Path(base))
        if run and Path(base) == run.base and Origin.of_run(run) != origin:
            base = original  # that run has since been started again, on another model
        is_original = Path(base).resolve() == Path(original).resolve()
        if origin.starts_from_result and (is_original or not may_be_model(base)):
            raise LaunchError(
                f"{adapter}: was trained on top of the result {original}, and needs the `base/` of "
                f"its own run, which is gone or replaced. If that was moved, set "
                f"`{adapters.BASE_KEY}` in {adapters.CONFIG} to it. `launch export RUN` writes a "
                "folder that needs no run."
            )
        revision = origin.revision if is_original else revision
    if not may_be_model(base):
        raise LaunchError(
            f"{adapter / adapters.CONFIG}: the adapter's base, {base}, is not a model folder on "
            f"this machine. Set `{adapters.BASE_KEY}` to the model's folder or Hub id."
        )
    return at_revision(base, revision)


def may_be_model(name: str) -> bool:
    return Path(name, "config.json").is_file() or bool(HUB_ID.fullmatch(name))


def at_revision(model: str, revision: str | None) -> str:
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
