"""What a model's raw outputs mean, as ``--task`` and ``--decode`` say."""

from __future__ import annotations

from collections.abc import Callable


class Meaning:
    """With no task, the outputs are only tensors."""

    def __init__(self, task: str | None = None, decode: str | Callable | None = None):
        self.task = task
        self.decode_with = decode
