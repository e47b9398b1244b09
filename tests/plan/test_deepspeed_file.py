"""A user's DeepSpeed file is laid over the shipped one, or refused key by key."""

import json
from pathlib import Path

import pytest

from launcher.errors import LaunchError
from launcher.plan.deepspeed_file import deepspeed_settings
from launcher.recipe import Recipe

SHIPPED = Path(__file__).parents[2] / "configs/deepspeed.json"
FOR_THE_TRAINER = {
    "train_batch_size": "auto",
    "gradient_clipping": "auto",
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2, "min_loss_scale": 1},
    "zero_optimization": {"overlap_comm": True, "reduce_bucket_size": 5e8},
}


def settings_with(path=None, content=None):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    run = {"deepspeed": path and str(path)}
    return deepspeed_settings(Recipe(model="m", output="o", data={"path": "d"}, run=run))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_stated_values_win_and_auto_is_left_to_the_recipe(tmp_path, encoding):
    ours = settings_with(tmp_path / "ds.json", json.dumps(FOR_THE_TRAINER).encode(encoding))
    assert ours == settings_with() | {
        "fp16.hysteresis": 2,
        "zero_optimization.overlap_comm": True,
        "zero_optimization.reduce_bucket_size": 500_000_000,
    }


def test_a_copy_of_the_shipped_file_changes_nothing(tmp_path):
    assert settings_with(tmp_path / "ds.json", SHIPPED.read_bytes()) == settings_with()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "zero_optimization.stage: .*run.zero"),
        ({"optimizer": {"params": {"lr": 1}}}, "optimizer.params.lr: .*train.learning_rate"),
        ({"gradient_accumulation_steps": 8}, "steps: .*train.gradient_accumulation"),
        ({"gradient_clipping": 1, "seed": 1}, "gradient_clipping: .*\n  seed: "),
        ({"data_types": {"grad_accum_dtype": "bf16"}}, "grad_accum_dtype: .*change the result"),
        ({"fp16": {"loss_scale": 128}}, "fp16.loss_scale: .*change the result"),
        ({"zero_optimization": {"overlap_com": True}}, "mean zero_optimization.overlap_comm"),
        ({"zero_optimization": {"sub_group_size": "1e9"}}, "sub_group_size: .*whole number"),
        ({"zero_optimization": 2}, "zero_optimization: "),
        ({"wall_clock_breakdown": 1}, "true or false"),
        (b'{"a": 1,\n}', "line 1 column 8"),
        (b'{"fp16": {}, "fp16": {}}', "`fp16` is given twice"),
        (b"[]", "one JSON object"),
        (None, "No such file"),
    ],
)
def test_what_cannot_be_used_is_refused_by_name(tmp_path, content, message):
    with pytest.raises(LaunchError, match=rf"(?s)run.deepspeed: .*ds.json.*{message}"):
        settings_with(tmp_path / "ds.json", content)
