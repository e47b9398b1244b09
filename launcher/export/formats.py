"""An export from start to end. What can be refused cheaply is refused before torch is imported."""

from contextlib import suppress
from pathlib import Path

from launcher.errors import LaunchError
from launcher.export.destination import Exported, free_folder, free_gguf_paths
from launcher.files import whole_folder
from launcher.imports import require
from launcher.inference.result import open_result
from launcher.run.folder import MERGED_ADAPTER

DTYPES = {"merged": ("fp32", "bf16", "fp16"), "gguf": ("fp16", "bf16", "q8_0", "fp32")}
SPELLINGS = {
    **dict.fromkeys(("f32", "float32"), "fp32"),
    **dict.fromkeys(("f16", "float16"), "fp16"),
    "bfloat16": "bf16",
}


def export_model(
    name: str,
    kind: str,
    out: Path,
    *,
    dtype: str | None = None,
    tensor_parallel: int = 1,
    trust_remote_code: bool = False,
) -> Exported:
    dtype = _checked_dtype(kind, dtype)
    try:
        if kind == "megatron":
            from launcher.export.megatron import export_megatron

            return export_megatron(name, free_folder(out), tensor_parallel)
        if kind != "gguf":
            folder = free_folder(out)
            with open_result(name, near=folder, trust_remote_code=trust_remote_code) as result:
                from launcher.export.adapter import export_adapter
                from launcher.export.merged import export_merged

                if kind == "adapter":
                    return export_adapter(result, folder)
                return export_merged(result, folder, dtype)
        require("gguf", "--format gguf")
        path, modelfile = free_gguf_paths(out)
        with open_result(name, near=path, trust_remote_code=trust_remote_code) as result:
            from launcher.export.gguf.writer import export_gguf

            return export_gguf(result, path, modelfile, dtype or "fp16")
    except OSError as error:
        raise LaunchError(
            f"{error.filename or out}: {error.strerror or error}. Nothing was exported. "
            "Fix that, or choose another --out."
        ) from error


def _checked_dtype(kind: str, typed: str | None) -> str | None:
    if typed is None:
        return None
    if kind not in DTYPES:
        raise LaunchError(f"--dtype: --format {kind} converts no weights. Leave the option out.")
    dtype = SPELLINGS.get(typed.lower(), typed.lower())
    if dtype not in DTYPES[kind]:
        choices = ", ".join(DTYPES[kind]).replace("fp", "f")
        more = " For smaller files, run llama-quantize on the f16 one." if kind == "gguf" else ""
        raise LaunchError(f"--dtype {typed}: --format {kind} takes {choices}.{more}")
    return dtype


def merge_for_training(name: str, out: Path, trust_remote_code: bool) -> None:
    """Merge an adapter into `out`, and keep it there for `--format adapter` of the new run."""
    from launcher.export.adapter import write_adapter
    from launcher.export.merged import export_merged

    with open_result(name, near=out, trust_remote_code=trust_remote_code) as result:
        export_merged(result, out, None)
        if not result.is_qlora:  # that is merged into rounded weights, not into the original's
            with suppress(LaunchError), whole_folder(out / MERGED_ADAPTER) as draft:
                write_adapter(result, draft)
