"""Build, simulate and judge variants of one int8 build, within a budget."""

from __future__ import annotations

import math
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from mmdeploy_parity.errors import ToolkitError, describe
from mmdeploy_parity.explain.progress import Progress
from mmdeploy_parity.repair.budget import Budget
from mmdeploy_parity.report.text import plural
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import SpareWorker
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator

# Whether a build passes, and a loss of 0 or more that is measured on detections or outputs.
Judge = Callable[[Simulator], tuple[bool, float]]

# The repaired settings list them all.
_TENSORS_NAMED = 6


class Variant(NamedTuple):
    """What differs from the user's build: arguments of ``config``, and further layers to keep in fp16."""

    options: tuple[tuple[str, str], ...] = ()
    layers: tuple[tuple[str, ...], ...] = ()

    @property
    def tensors(self) -> list[str]:
        return list(dict.fromkeys(name for layer in self.layers for name in layer))

    def with_option(self, key: str, value: str | None) -> Variant:
        options = {**dict(self.options), key: value}
        return self._replace(options=tuple(sorted((name, chosen) for name, chosen in options.items() if chosen)))

    def apply(self, build: RknnBuild) -> RknnBuild:
        config = {**build.config, **dict(self.options)}
        tensors = list(dict.fromkeys([*build.fp16_tensors, *self.tensors]))
        return build.model_copy(update=dict(config=config, fp16_tensors=tensors))

    def describe(self) -> list[str]:
        changes = [f'{key}={value!r}' for key, value in self.options]
        named = ', '.join(self.tensors[:_TENSORS_NAMED])
        if more := self.tensors[_TENSORS_NAMED:]:
            named += f' and {len(more)} more'
        return [*changes, f'fp16 for {named}'] if named else changes

    def in_brief(self) -> str:
        changes = self._replace(layers=()).describe()
        changes += [f'{plural(len(self.tensors), "tensor")} in fp16'] if self.tensors else []
        return ', '.join(changes) or 'no change'


@dataclass(frozen=True)
class Trial:
    """One build that was tried.

    Attributes:
        changes: How it differs from the user's build.
        loss: Infinite if the outputs were not finite, or if there is an ``error``.
        fp16_layers: How many layers left int8. A convolution and its activation count as two.
        error: Why the toolkit could not build or run it.
    """

    changes: list[str]
    passed: bool
    loss: float
    fp16_layers: int = 0
    error: str | None = None


class Trials:
    """Tries each variant once, in a worker of its own, so that a crash or a timeout costs only that trial."""

    def __init__(self, build: RknnBuild, judge: Judge, budget: Budget, python: Path | None, progress: Progress):
        self._build, self._judge, self._budget, self._progress = build, judge, budget, progress
        self._worker = SpareWorker(python)
        self.done: dict[Variant, Trial] = {}
        self.cut_short = False

    def run(self, variant: Variant) -> Trial | None:
        """Return the variant's trial, or None if the budget is spent."""
        if variant not in self.done:
            if self._budget.exhausted:
                self.cut_short = True
                return None
            seconds = self._budget.seconds_left
            title = f'Trial {len(self.done) + 1}, with {seconds:.0f} s left: {variant.in_brief()}'
            with self._budget.spending(), self._progress.step(title):
                self.done[variant] = self._try(variant, time.monotonic() + seconds)
        return self.done[variant]

    def _try(self, variant: Variant, deadline: float) -> Trial:
        try:
            simulator = Simulator(self._worker.take(deadline=deadline), variant.apply(self._build))
            passed, loss = self._judge(simulator)
        except ToolkitError as error:
            self.close()
            late = time.monotonic() >= deadline
            self.cut_short |= late
            return Trial(variant.describe(), False, math.inf, error='Out of time.' if late else describe(error))
        loss = math.inf if math.isnan(loss) else float(loss)
        return Trial(variant.describe(), bool(passed), loss, len(simulator.kept_in_fp16))

    def close(self) -> None:
        self._worker.close()
