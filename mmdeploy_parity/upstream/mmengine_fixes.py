"""Ways around mmengine's loading of checkpoints and its handling of ranks."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial

import torch
from mmengine import dist
from mmengine.runner import checkpoint as mmengine_checkpoint

from mmdeploy_parity.upstream.patching import replaced


@contextmanager
def checkpoints_loaded_by(load: Callable[..., dict]) -> Iterator[None]:
    """Route ``load_checkpoint`` through ``load(stock, model, ...)``. It only logs the weights that do not fit."""
    with replaced(mmengine_checkpoint, 'load_checkpoint', partial(load, mmengine_checkpoint.load_checkpoint)):
        yield


def seen_as_distributed(distributed: bool) -> AbstractContextManager:
    """Choose whether mmengine knows of the other ranks. It would shard rank 0's own data, and wait to download."""
    return replaced(dist.utils, 'is_distributed', lambda: distributed)


def without_choosing_a_gpu() -> AbstractContextManager:
    """``init_dist`` gives each rank a GPU, whether or not there is one."""
    return replaced(torch.cuda, 'set_device', lambda _: None)
