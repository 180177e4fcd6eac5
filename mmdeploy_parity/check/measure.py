"""Run some runners over many samples, one sample at a time, never computing what the cache holds."""

from __future__ import annotations

from collections.abc import Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Generic, NamedTuple

from mmdeploy_parity.check.interfaces import Runner, Task
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.comparator import Comparator, P
from mmdeploy_parity.errors import (
    InputError,
    MalformedOutputError,
    RunnerError,
    ToolkitError,
    UnusableSampleError,
    describe,
    log_error,
)
from mmdeploy_parity.samples.names import Sample
from mmdeploy_parity.store.cache import OutputCache

# A reference that has crashed on this many samples, and run on none, is at fault itself.
_HOPELESS = 20


class Failure(NamedTuple):
    """Why a converted model gave no result, and whether it ran but gave outputs of the wrong form."""

    message: str
    malformed: bool


@dataclass
class Measured(Generic[P]):
    """What some samples gave. Everything is keyed by sample name.

    Attributes:
        predictions: Each runner's, under its name.
        unusable: Why a sample could not be read, prepared, or run by the reference.
        crashes: Those among them on which the reference itself raised.
        reused: How many results came from the cache.
    """

    predictions: dict[str, MutableMapping[str, P]]
    failures: dict[str, Failure] = field(default_factory=dict)
    unusable: dict[str, str] = field(default_factory=dict)
    crashes: list[str] = field(default_factory=list)
    reused: int = 0

    def add(self, other: Measured[P]) -> None:
        for runner, predictions in other.predictions.items():
            self.predictions[runner].update(predictions)
        self.failures.update(other.failures)
        self.unusable.update(other.unusable)
        self.crashes += other.crashes
        self.reused += other.reused


def measure(
    task: Task[P],
    comparator: Comparator[P],
    runners: Mapping[str, Runner[P]],
    samples: Sequence[Sample],
    run: Run,
    description: str,
) -> Measured[P]:
    """Run the runners on each sample in turn, so that they share its decoding."""
    measured = Measured({name: comparator.new_predictions() for name in runners})
    with ExitStack() as stack:
        caches = {name: stack.enter_context(_cache_of(runner, comparator, run)) for name, runner in runners.items()}
        for done, sample in enumerate(run.terminal.track(samples, description), 1):
            try:
                sample_key = task.cache_keys.of_sample(sample)
                for name, runner in runners.items():
                    prediction = caches[name].get(sample_key) if sample_key else None
                    measured.reused += prediction is not None
                    if prediction is None:
                        prediction = _predict(runner, sample, comparator, measured)
                        if sample_key and sample.name not in measured.failures:
                            caches[name].put(sample_key, prediction)
                    measured.predictions[name][sample.name] = prediction
            except UnusableSampleError as error:
                measured.unusable[sample.name] = error.reason
            if len(measured.crashes) == done == _HOPELESS:
                raise RunnerError(f'No sample can be used. {sample.name}: {measured.unusable[sample.name]}.')
    return measured


def _cache_of(runner: Runner[P], comparator: Comparator[P], run: Run) -> OutputCache:
    cache = OutputCache(runner.cache_key if comparator.packs_all else None, comparator, run.notice)
    if not runner.is_reference:
        # No key can cover a backend's drivers, so its outputs are kept only for resuming a stopped run.
        run.when_finished.append(cache.discard)
    return cache


def _predict(runner: Runner[P], sample: Sample, comparator: Comparator[P], measured: Measured[P]) -> P:
    try:
        prediction = runner.run(sample)
    except (InputError, ToolkitError, OSError):
        raise
    except Exception as error:  # A model is code, and can raise anything.
        log_error(error)
        if runner.is_reference:
            measured.crashes.append(sample.name)
            raise UnusableSampleError(str(error), f'the reference cannot run on it ({describe(error)})') from error
        if not isinstance(error, RunnerError):
            raise
        # A model that runs on some inputs and not on others is wrong, which is more than a crash would say.
        measured.failures[sample.name] = Failure(str(error), isinstance(error, MalformedOutputError))
        return comparator.nothing()
    comparator.require_comparable(prediction)
    return prediction
