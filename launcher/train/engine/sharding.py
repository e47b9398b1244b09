"""Reaching a model's weights under ZeRO-3, where each rank holds a part of every one."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager

import deepspeed
import torch
from torch import Tensor
from transformers.integrations import HfDeepSpeedConfig

from launcher.plan.planner import Plan
from launcher.train.engine.config import deepspeed_config


@contextmanager
def sharded_loading(plan: Plan) -> Iterator[None]:
    """In this block `from_pretrained` loads only this rank's part of each weight."""
    # transformers keeps a weak reference to this object, and shards for as long as it lives.
    config = HfDeepSpeedConfig(deepspeed_config(plan))
    try:
        yield
    finally:
        del config


def gathered(tensors: Iterable[Tensor]) -> AbstractContextManager[None]:
    """The tensors are whole in this block, for reading. Every rank must enter it."""
    return deepspeed.zero.GatheredParameters(list(tensors))


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)
