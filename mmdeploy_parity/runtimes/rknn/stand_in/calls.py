"""The toolkit's calls, as the stand-in passes them on. No call takes a device: the stand-in drops ``target``."""

from __future__ import annotations

import shutil
from collections import defaultdict
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.errors import InputError, RunnerError, ToolkitError, describe
from mmdeploy_parity.files import file_digest, read_text, require_file
from mmdeploy_parity.models.engine import Arrays
from mmdeploy_parity.programs.listener import Line, Reply, Request
from mmdeploy_parity.runtimes.rknn.record import BuildRecord, find_record, save_record
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.client import Worker
from mmdeploy_parity.runtimes.rknn.toolkit.hybrid import with_plan
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.rknn.toolkit.settings import read_build
from mmdeploy_parity.runtimes.rknn.toolkit.simulator import Simulator, check_config, first_hybrid_step
from mmdeploy_parity.runtimes.rknn.toolkit.toolkit1 import refuse_toolkit1
from mmdeploy_parity.store.work_dir import WorkDir

# Is told of each inference: the model, the arrays as it read them, the call's options and the outputs.
Observer = Callable[[Request, ServedModel, Arrays, Mapping[str, Any], Arrays], None]

_FAILURE = -1
_NEEDS_A_BOARD = 'It needs a board. Leave that call out while you check the script.'
_NEEDS_ONNX = 'The reference of a check is an ONNX model. Export one, and load it with load_onnx.'
_UNSERVED = {
    **dict.fromkeys(('eval_perf', 'eval_memory'), _NEEDS_A_BOARD),
    **dict.fromkeys(('load_pytorch', 'load_tflite', 'load_tensorflow', 'load_caffe', 'load_darknet'), _NEEDS_ONNX),
}


@dataclass
class _Instance:
    """What has been done with one ``RKNN`` or ``RKNNLite`` object."""

    config: dict[str, Any] = field(default_factory=dict)
    configured: Line | None = None
    onnx_file: Path | None = None
    load_onnx: dict[str, Any] = field(default_factory=dict)
    model: ServedModel | None = None
    is_started: bool = False

    def built_model(self, call: str) -> ServedModel:
        if self.model is None or self.model.simulator is None:
            raise RunnerError(f'{call} needs a model. Call build or load_rknn first.')
        return self.model


class ToolkitCalls:
    """Each public method serves the call of its name. Where the toolkit would fail, so does the call.

    Args:
        model_input: What the user has stated of it, which is saved with each build's record.

    Attributes:
        models: Each build, in the order in which they were made.
        refusals: Why calls have failed.
    """

    def __init__(self, run: Run, python: Path | None, observe: Observer, model_input: Mapping[str, Any] | None = None):
        self._run, self._python, self._observe = run, python, observe
        self._model_input = model_input or {}
        self._instances: dict[str, _Instance] = defaultdict(_Instance)
        self._by_content: dict[str, ServedModel] = {}
        self._workers = ExitStack()
        self.models: list[ServedModel] = []
        self.refusals: list[str] = []

    def close(self) -> None:
        self._workers.close()

    def offer(self, model: ServedModel) -> None:
        """Answer ``load_rknn`` of a model's file with that model, and not with a new build."""
        assert model.file
        self._by_content[file_digest(model.file)] = model

    def answer(self, request: Request) -> Reply:
        """Raises `InputError` for a call that cannot be served."""
        arguments = dict(request.arguments)
        instance = self._instances[arguments.pop('handle')]
        try:
            return getattr(self, request.call)(request, instance, **arguments) or Reply(0)
        except RunnerError as error:
            self.refusals.append(f'{request.call} failed at {request.place}. {describe(error)}')
            return Reply(None if request.call == 'inference' else _FAILURE, message=self.refusals[-1])
        except InputError as error:
            raise InputError(f'{request.place}: {error}') from error

    def unserved(self, request: Request, instance: _Instance, name: str) -> None:
        advice = _UNSERVED.get(name, 'Leave that call out while you check the script.')
        raise InputError(f'The simulator behind the stand-in cannot serve {name}. {advice}')

    def config(self, request: Request, instance: _Instance, settings: dict) -> None:
        instance.config, instance.configured = _given(settings), next(iter(request.lines), None)

    def load_onnx(self, request: Request, instance: _Instance, model: str, settings: dict) -> None:
        instance.onnx_file, instance.load_onnx = require_file(request.path(model), 'ONNX model'), _given(settings)

    def build(self, request: Request, instance: _Instance, settings: dict) -> None:
        self._build(instance, self._read_build(request, instance, settings))

    def hybrid_quantization_step1(self, request: Request, instance: _Instance, settings: dict, options: dict) -> None:
        build = self._read_build(request, instance, settings)
        with Worker(self._python) as worker, self._run.terminal.step('Calibrating the RKNN model'):
            check_config(worker, build.config, quantises=True)
            files = first_hybrid_step(worker, build, options)
            model, _, plan = (Path(shutil.copy(file, request.folder)) for file in files)
        WorkDir(request.folder).save(model.name, BuildRecord.of(model, build, plan=read_text(plan)))

    def hybrid_quantization_step2(
        self, request: Request, instance: _Instance, model: str, data: str, plan: str
    ) -> None:
        require_file(request.path(data), 'data of hybrid quantisation')
        record = self._record_of(require_file(request.path(model), 'model of hybrid quantisation'))
        edited = read_text(require_file(request.path(plan), 'plan of hybrid quantisation'))
        self._build(instance, with_plan(record.build, record.plan or '', edited), edited)

    def export_rknn(self, request: Request, instance: _Instance, path: str) -> None:
        model = instance.built_model('export_rknn')
        assert model.simulator
        model.file = request.path(path)
        try:
            model.simulator.export(model.file)
            save_record(model.file, model.simulator)
        except OSError as error:
            raise RunnerError(f'Cannot write {model.file}: {error.strerror}.') from error
        self.offer(model)

    def load_rknn(self, request: Request, instance: _Instance, path: str) -> None:
        file = request.path(path)
        if not file.is_file():
            raise RunnerError(f'There is no file {file}')
        instance.model = self._by_content.get(file_digest(file))
        if instance.model is None:
            record = self._record_of(file)
            self._run.files.inputs.add([file, record.build.onnx_file])
            model = self._build(instance, record.build, record.plan)
            model.file, model.record = file, record
            self.offer(model)

    def accuracy_analysis(self, request: Request, instance: _Instance, inputs: Any, output_dir: str) -> None:
        simulator = instance.built_model('accuracy_analysis').simulator
        assert simulator
        files = [request.path(name) for name in (inputs if isinstance(inputs, list) else [inputs])]
        if not all(isinstance(name, str) for name in inputs):
            raise InputError('The stand-in serves accuracy_analysis only with the paths of files as its inputs.')
        simulator.analyse_accuracy(files, request.path(output_dir))

    def init_runtime(self, request: Request, instance: _Instance, async_mode: bool) -> None:
        instance.built_model('init_runtime')
        instance.is_started = True
        if async_mode:
            self._run.notice("With async_mode a board returns the previous frame's outputs. The simulator does not.")

    def inference(self, request: Request, instance: _Instance, settings: dict, data_type: Any = None) -> Reply:
        model, options = instance.built_model('inference'), _given(settings)
        refuse_toolkit1(dict(config={}, load_onnx={}, inference=options), {})
        if not instance.is_started:
            raise RunnerError('Call init_runtime first.')
        if data_type and any(array.dtype.name != data_type for array in request.arrays):
            raise InputError(f'The stand-in cannot serve inference with data_type={data_type!r} on other arrays.')
        fed = model.shaped(request.arrays, options)
        outputs = model.infer(fed, options)
        self._observe(request, model, fed, options, outputs)
        return Reply(True, outputs)

    def release(self, request: Request, instance: _Instance) -> None:
        instance.model, instance.is_started = None, False  # The build lives on, to be judged.

    def _read_build(self, request: Request, instance: _Instance, settings: dict) -> RknnBuild:
        if instance.onnx_file is None:
            raise RunnerError('Call load_onnx first.')
        arguments = _given(settings)
        if 'dataset' in arguments:
            arguments['dataset'] = str(request.path(arguments['dataset']))
        calls = dict(config=instance.config, load_onnx=instance.load_onnx, build=arguments)
        return read_build(calls, instance.onnx_file, self._run.files.inputs)

    def _build(self, instance: _Instance, build: RknnBuild, plan: str | None = None) -> ServedModel:
        built = RknnModel(build.model_copy(update={'model_input': build.model_input.overridden(self._model_input)}))
        worker = self._workers.enter_context(Worker(self._python))
        check_config(worker, build.config, quantises=build.quantises or built.is_prequantised)
        instance.model = model = ServedModel(built, None, configured=instance.configured)
        self.models.append(model)
        with self._run.terminal.step(f'Building the RKNN model ({built.precision})'):
            try:
                model.simulator = Simulator(worker, built.build, plan=plan, remembers=True)
            except ToolkitError as error:
                model.crash = error
                raise
        return model

    def _record_of(self, file: Path) -> BuildRecord:
        record = find_record(file)
        if record is None:
            raise InputError(
                f'The simulator cannot load {file}, so it needs a record of how that file was built, and there is none '
                'beside it. To get one, run the script that makes the file under this command, as in: mmdeploy-parity '
                'run -- convert.py. Keep the folder .parity beside the file.'
            )
        if changed := record.changed_file():
            raise InputError(
                f'{file.name} was built from {changed}, which has since been changed or removed. Restore that file, '
                'or run the script that makes the model under this command again.'
            )
        record.build.model_input = record.build.model_input.overridden(record.model_input)
        return record


def _given(settings: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if value is not None}
