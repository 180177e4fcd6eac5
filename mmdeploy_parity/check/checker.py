"""The predictions of every runner of a task, which the stages of one run share."""

from __future__ import annotations

from collections.abc import Collection, Mapping, MutableMapping, Sequence
from typing import Any, Generic, Protocol

from mmdeploy_parity.check.interfaces import ConvertedModel, ModelResults, Runner, Task
from mmdeploy_parity.check.measure import Failure, Measured, measure
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.compare.comparator import Comparator, P
from mmdeploy_parity.errors import InputError, RunnerError, log_error
from mmdeploy_parity.explain.explanation import Explanation
from mmdeploy_parity.results.report import StoredOutputs
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.store.arrays import load_arrays, save_arrays
from mmdeploy_parity.store.samples import samples_json

# The reference imitates the accepted causes. Labels, and what those causes cost, are scored against PyTorch as it is.
REFERENCE, PYTORCH = 'reference', 'pytorch'
# In a branch, the model under test and its source can follow the same step.
_SOURCE = 'source_'


class Sharing(Protocol):
    """Has several processes `measure` a share of the samples each."""

    def __call__(
        self, checker: Checker, model: ConvertedModel, comparator: Comparator, runners: Mapping[str, Runner]
    ) -> Measured: ...


class Checker(Generic[P]):
    """A task with its samples, and all that has been predicted for them.

    Args:
        fitted: The names of the samples that a repair was fitted to.
        sharing: Spreads the samples over the ranks of a launcher.

    Attributes:
        explanations: Those of the models that have been explained, by the step that made each.
    """

    def __init__(
        self,
        task: Task[P],
        samples: Sequence[Any],
        run: Run,
        settings: ParitySettings,
        *,
        fitted: Collection[str] = (),
        sharing: Sharing | None = None,
    ):
        self.task = task
        self.run = run
        self.settings = settings
        self.fitted = fitted
        self.explanations: dict[str, Explanation] = {}
        self._samples = samples
        self._sharing = sharing
        self._prefix = run.prefix
        self._trunk: Checker[P] | None = None
        self._predictions: dict[str, MutableMapping[str, P]] = {}

    @property
    def samples(self) -> list[Any]:
        return self.run.usable(self._samples)

    @property
    def skipped(self) -> list[str]:
        """The names of the samples that were given, and are of no use."""
        usable = {sample.name for sample in self.samples}
        return [sample.name for sample in self._samples if sample.name not in usable]

    def branch(self, name: str, samples: Sequence[Any], task: Task[P] | None = None) -> Checker[P]:
        """Return a checker for one more model after a step, on all samples or some. It runs in this process alone.

        It starts from what has been predicted here, and stores its predictions in files of its own.

        Args:
            task: Takes the place of this one's, for a model whose accepted causes are others.
        """
        branch = Checker(task or self.task, samples, self.run, self.settings, fitted=self.fitted)
        branch.explanations = dict(self.explanations)
        branch._prefix, branch._trunk = f'{self._prefix}{name}_', self
        if task and (task.imitated() or self.task.imitated()):
            branch._predictions[REFERENCE] = {}
        return branch

    def take_reference_from(self, other: Checker[P]) -> None:
        """Spare the reference a second run. A repair can remove an accepted cause or bring one, which changes it."""
        for name in (PYTORCH,) if other.task.imitated() or self.task.imitated() else (PYTORCH, REFERENCE):
            if name in other._predictions:
                self._predictions[name] = other._predictions[name]

    def predictions(self, name: str, comparator: Comparator[P]) -> MutableMapping[str, P]:
        """Return a runner's predictions so far, those of this run's earlier processes included."""
        if name not in self._predictions and self._trunk:
            self._predictions[name] = comparator.new_predictions()
            known = self._trunk.predictions(name.removeprefix(_SOURCE), comparator)
            self._predictions[name].update((one.name, known[one.name]) for one in self.samples if one.name in known)
        elif name not in self._predictions:
            file = self._file(name, comparator)
            is_stored = comparator.packs_all and self.run.is_resumed and self.run.files.owns(file)
            stored = comparator.unpack(load_arrays(self.run.files.path / file)) if is_stored else None
            self._predictions[name] = stored or comparator.new_predictions()
        return self._predictions[name]

    def runner(self, name: str, model: ConvertedModel) -> Runner[P]:
        if name == REFERENCE:
            return self.task.reference()
        return self.task.plain_reference() if name == PYTORCH else model.open(self.task)

    def measure(
        self, name: str, model: ConvertedModel, comparator: Comparator[P]
    ) -> tuple[ModelResults[P], list[Failure]]:
        """Run a converted model, and the reference where it has not run yet. Samples of no use are skipped."""
        wanted = [REFERENCE, PYTORCH] if self.task.imitated() else [REFERENCE]
        lacking = [side for side in wanted if self._lacking(side, comparator)]
        runners = {side: self.runner(side, model) for side in (*lacking, name)}
        if self._sharing and comparator.packs_all:
            measured = self._sharing(self, model, comparator, runners)
        else:
            measured = measure(
                self.task, comparator, runners, self.samples, self.run, f'Comparing with {model.runtime}'
            )
        print(f'Results taken from the cache: {measured.reused}', flush=True)
        self._skip(measured)
        for side, predictions in measured.predictions.items():
            self._predictions[side] = self._in_order(predictions)
        if self.task.has_labels and PYTORCH not in wanted and self._lacking(PYTORCH, comparator):
            self.predictions(PYTORCH, comparator).update(self._predictions[REFERENCE])
        return ModelResults(model, runners[name], self._predictions[name]), self._failures(measured, runners[name])

    def measure_source(self, model: ConvertedModel, comparator: Comparator[P]) -> ModelResults[P] | None:
        """Return the predictions of a model that another was made from. None if it cannot be run."""
        step = f'{_SOURCE}{model.made_by}' if self._trunk else model.made_by
        name = REFERENCE if self.task.is_reference(model) else step
        try:
            runner, lacking = model.open(self.task), self._lacking(name, comparator)
            if lacking:
                measured = measure(self.task, comparator, {name: runner}, lacking, self.run, 'Running the ONNX model')
                for problem in (*(one.message for one in measured.failures.values()), *measured.unusable.values()):
                    raise RunnerError(problem)
                self._predictions[name].update(measured.predictions[name])
                self.store(name, comparator)
        except (InputError, RunnerError) as error:  # A graph for another backend can hold its own operators.
            log_error(error)
            self.run.notice(f'There is no comparison with the ONNX model. {error}')
            return None
        return ModelResults(model, runner, self._predictions[name])

    def store(self, name: str, comparator: Comparator[P], predictions: Mapping[str, P] | None = None) -> str:
        """Save a runner's predictions, or others under its name, and return the file's path relative to the report."""
        file = self._file(name, comparator)
        with self.run.files.writing(file) as partial:
            save_arrays(partial, comparator.pack(predictions or self._predictions[name]))
        return file

    def store_pair(self, reference: str, converted: str) -> StoredOutputs:
        """Save which files the samples' names stand for, and return that with two files of predictions."""
        identities = {sample.name: self.task.cache_keys.identify(sample) for sample in self.samples}
        known = {name: identity for name, identity in identities.items() if identity}
        outputs = StoredOutputs(reference=reference, converted=converted)
        if known:
            outputs.samples = f'run/{self._prefix}samples.json'
            self.run.files.write_text(outputs.samples, samples_json(known))
        return outputs

    def _file(self, name: str, comparator: Comparator[P]) -> str:
        return f'run/{self._prefix}{comparator.file_prefix}{name}.npz'

    def _lacking(self, name: str, comparator: Comparator[P]) -> list[Any]:
        known = self.predictions(name, comparator)
        return [sample for sample in self.samples if sample.name not in known]

    def _in_order(self, predictions: MutableMapping[str, P]) -> MutableMapping[str, P]:
        """Keep the usable samples' predictions, in the samples' order, in which ranks do not return them."""
        names = [sample.name for sample in self.samples]
        for name in set(predictions) - set(names):
            del predictions[name]
        return predictions if list(predictions) == names else {name: predictions[name] for name in names}

    def _skip(self, measured: Measured[P]) -> None:
        samples = self.samples
        if len(measured.crashes) == len(samples):
            raise RunnerError(f'No sample can be used. {samples[0].name}: {measured.unusable[samples[0].name]}.')
        self.run.skip_some(samples, measured.unusable)

    def _failures(self, measured: Measured[P], runner: Runner[P]) -> list[Failure]:
        """Return why samples gave no result. Raises `RunnerError` if the model runs on no input at all."""
        failures = [measured.failures[sample.name] for sample in self.samples if sample.name in measured.failures]
        if len(failures) == len(self.samples) and not (failures[0].malformed or self._runs_as_traced(runner)):
            raise RunnerError(failures[0].message)
        return failures

    def _runs_as_traced(self, runner: Runner[P]) -> bool:
        """A model that runs on the export's sample, and on no other, is wrong and not just broken."""
        sample = self.task.sample_as_traced(runner)
        if sample is None:
            return False
        try:
            runner.run(sample)
        except RunnerError as error:
            log_error(error)
            return False
        return True
