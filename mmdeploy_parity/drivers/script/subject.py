"""The model that a script has built or run, with the samples to judge it on and what its inputs should be."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from mmdeploy_parity.check.checker import Checker
from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.plain.model import PlainModel, open_build
from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.simulate import with_raw_pixels_assumed
from mmdeploy_parity.drivers.tensor_samples import Inputs
from mmdeploy_parity.errors import InputError
from mmdeploy_parity.files import absolute, require_file
from mmdeploy_parity.models.onnx import graph_inputs, load_graph
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.runtimes.onnxruntime import OnnxModel
from mmdeploy_parity.runtimes.rknn.explain.feed_reading import value_range
from mmdeploy_parity.runtimes.rknn.explain.normalisation import are_pixels
from mmdeploy_parity.runtimes.rknn.simulated import Calling
from mmdeploy_parity.runtimes.rknn.stand_in.served import ServedModel
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.runtimes.script.feeding import Feeding, Wanted
from mmdeploy_parity.runtimes.script.inputs import ImageInput, ScriptInputs, in_nchw, is_for_pixels, most_usual
from mmdeploy_parity.runtimes.script.observed import Call, Model, Observed
from mmdeploy_parity.samples.arrays import ArraySample, input_size
from mmdeploy_parity.samples.names import unique_names
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.tasks.tensors import OnnxTask, TensorSample

_CALLS_FOR_A_RANGE = 16


def choose_model(
    builds: Sequence[ServedModel], observed: Observed, named: str | None
) -> tuple[Model | None, list[str]]:
    """Return the model to judge, and the names of the others. A script with RKNN has ONNX Runtime as a helper."""
    sessions: list[Model] = [model for model in observed.models if isinstance(model, Path)]
    models = _shipped_builds(builds, observed) or sessions
    if named is not None and models:
        everything: list[Model] = [*builds, *sessions]
        chosen = next((model for model in everything if _is_named(model, named)), None)
        if chosen is None:
            raise InputError(f'The script uses no model {named}, but {", ".join(model.name for model in models)}.')
        models = list(dict.fromkeys([chosen, *models]))
    return next(iter(models), None), [model.name for model in models[1:]]


def _shipped_builds(builds: Sequence[ServedModel], observed: Observed) -> list[Model]:
    """Return those that were run or saved, the former first. If there are none, it is the last one."""
    used = [model for model in builds if model.file or observed.calls_of(model)]
    return [*sorted(used or builds[-1:], key=lambda model: not observed.calls_of(model))]


def _is_named(model: Model, name: str) -> bool:
    files = [model] if isinstance(model, Path) else filter(None, [model.file, model.built.build.onnx_file])
    return any(name == file.name or absolute(name) == file for file in files)


class Subject:
    """What ``model_input`` leaves open is taken from the script, where any choice would be right.

    Args:
        sources: Those of ``--inputs``. Without any, the samples are what the script has fed.

    Attributes:
        inputs: None if the script has not run the model.
    """

    def __init__(
        self,
        run: Run,
        settings: ParitySettings,
        options: PlainOptions,
        model: Model,
        observed: Observed,
        sources: Sequence[str],
    ):
        self.run, self.settings, self.options, self.model, self.observed = run, settings, options, model, observed
        self.sources = sources
        calls = most_usual(observed.calls_of(model))
        self.first_build = model.built if isinstance(model, ServedModel) else _described(model, calls[0], options)
        self._require_files()
        self.inputs = None
        if calls:
            ports = model.ports_for(calls[0].options) if isinstance(model, ServedModel) else self.first_build.ports
            with run.terminal.step('Tracing the arrays back to the images'):
                self.inputs = ScriptInputs(calls, ports, observed.pictures)
        self.plain: PlainModel = open_build(
            run, self.first_build, self._find_samples(), options, settings, own_input=self._own_input()
        )
        self.source = OnnxModel([self.first_build.build.onnx_file], graph=self.plain.built.whole)
        self.task = OnnxTask(self.source, self.plain.engine, self.plain.meaning, takes_bgr=self.plain.files.takes_bgr)
        self.checker = Checker(self.task, self._samples_of_the_build(), run, settings)

    @property
    def built(self) -> RknnModel:
        return self.plain.built if self.inputs else with_raw_pixels_assumed(self.checker, self.plain.built)

    @property
    def has_checkable_feed(self) -> bool:
        return bool(self.inputs and self.inputs.images)

    @property
    def why_unchecked(self) -> str:
        """Say why a feed that could not be traced keeps the run from a pass. It is empty if it does not."""
        inputs = self.inputs
        if inputs is None:
            return ''
        if inputs.image_slots and self.observed.pictures:
            port, fed = inputs.ports[inputs.image_slots[0]], inputs.calls[0].fed[inputs.image_slots[0]]
            shape = inputs.calls[0].shapes[inputs.image_slots[0]]
            due = (
                '' if port.fed_shape in (shape, (1, *shape)) else f' The model takes the shape {list(port.fed_shape)}.'
            )
            return (
                f'What it feeds {port.name} ({fed.dtype}, {list(shape)}, {value_range([fed])}) is none of the images '
                f'that it has read, stretched, letterboxed or cropped at the centre.{due} --app can judge its results.'
            )
        for slot in (slot for slot in inputs.image_slots if is_for_pixels(inputs.ports[slot])):
            arrays = [call.fed[slot] for call in inputs.calls[:_CALLS_FOR_A_RANGE]]
            if not are_pixels(arrays):
                return (
                    f'It feeds {inputs.ports[slot].name} {value_range(arrays)}, and mean_values and std_values are '
                    'meant for pixels from 0 to 255. It has read no image, so that is not proven to be a fault.'
                )
        if isinstance(self.model, Path):
            return 'It feeds ONNX Runtime no image that it has read, so there is nothing to compare its arrays with.'
        return ''

    @property
    def calling(self) -> Calling:
        """How the build is called when it is judged by itself. The script's own feed has a stage of its own."""
        if self.inputs is None:
            return Calling(host_may_normalise=self.plain.host_normalises, is_watched=True)
        first = self.inputs.first
        settings_normalise = any(map(is_for_pixels, self.first_build.calibration_ports))
        on_host = first is None or not (first.feeds_pixels or settings_normalise)
        return Calling(host_may_normalise=on_host, is_watched=True, has_judged_feed=first is not None)

    @cached_property
    def calls(self) -> dict[str, Call]:
        """The script's calls, by the name of their sample."""
        inputs = self.inputs
        if inputs is None:
            return {}
        images = [[image.origin.pictures[call] for image in inputs.images.values()] for call in inputs.calls]
        names = ('+'.join(one.image.name for one in row) or f'call {number}' for number, row in enumerate(images, 1))
        return dict(zip(unique_names(names), inputs.calls))

    @cached_property
    def feeding(self) -> Feeding:
        assert self.inputs
        return Feeding(self.inputs, {slot: self._wanted(slot, image) for slot, image in self.inputs.images.items()})

    @cached_property
    def fed_samples(self) -> list[TensorSample]:
        """A sample for each call, whose inputs are those of a correct program."""
        assert self.inputs and self.inputs.first
        pictures, resizing, samples = self.inputs.first.origin.pictures, self.feeding.resizing(()), []
        for name, call in self.calls.items():
            place = resizing.place_size(pictures[call].size)
            samples.append(TensorSample(name, partial(self._right_inputs, call), pictures[call].image, place))
        return samples

    def knows_normalisation(self, slot: int) -> bool:
        """Whether the user, the model's convention or the settings say what mean and std an input takes."""
        return self.plain.known.states_normalisation or is_for_pixels(self.first_build.calibration_ports[slot])

    def _right_inputs(self, call: Call) -> Sequence[np.ndarray]:
        assert self.inputs
        fed = self.feeding.fed(call, ())
        normalising = list(self.inputs.graph_ports)
        for slot, image in self.inputs.images.items():  # Where the settings are wrong, the graph does not see these.
            if image.feeds_pixels and self._normalises_inside(slot):
                normalising[slot] = self.plain.built.trained_ports[slot]
        return [one.normalise(port.read(array)) for one, port, array in zip(normalising, self.inputs.graph_ports, fed)]

    def _normalises_inside(self, slot: int) -> bool:
        assert self.inputs
        return isinstance(self.model, ServedModel) and not self.inputs.ports[slot].passes_through

    def _wanted(self, slot: int, image: ImageInput) -> Wanted:
        """A script that feeds the RKNN model plain pixels is right. The mean and std are then up to the build."""
        assert self.inputs
        port, known = self.inputs.ports[slot], self.plain.known
        if not self.knows_normalisation(slot) or (image.feeds_pixels and self._normalises_inside(slot)):
            normalised = image.seen_as
        else:
            trained = self.plain.built.trained_ports[slot]
            mean, std = (np.resize(values, (port.shape[1], 1, 1)) for values in (trained.mean, trained.std))
            normalised = replace(port, mean=mean, std=std)
        is_bgr = image.is_bgr if known.takes_bgr is None else known.takes_bgr
        resizing = self.plain.filled_in(image.origin.keys).resizing(input_size(in_nchw(port).shape))
        return Wanted(normalised, is_bgr, resizing)

    def _own_input(self) -> dict[str, Any]:
        keys = self.inputs.own_model_input() if self.inputs else {}
        is_uniform = self.inputs and len(self.inputs.images) == 1
        if not is_uniform or any(map(is_for_pixels, self.first_build.calibration_ports)):
            return {key: value for key, value in keys.items() if key not in ('mean', 'std')}
        return keys

    def _find_samples(self) -> Inputs:
        names = self.first_build.input_names
        if self.sources or self.inputs is None:
            return Inputs.find(self.sources, names, self.settings.image_root)
        return Inputs([], [ArraySample(name, self._files_of(call)) for name, call in self.calls.items()])

    def _files_of(self, call: Call) -> list[Path]:
        assert self.inputs
        files = []
        for slot in range(len(self.inputs.ports)):
            if image := self.inputs.images.get(slot):
                files.append(image.origin.pictures[call].image.path)
            else:
                files.append(self.observed.scratch / f'call_{call.number}_{slot}.npy')
                np.save(files[-1], self.inputs.seen(call.fed)[slot])
        return files

    def _samples_of_the_build(self) -> Sequence[TensorSample]:
        """With the script's own resize, the simulator's outputs for a right script serve this check too."""
        if self.sources or not self.has_checkable_feed:
            return self.plain.files.samples
        meaning, resizing = self.plain.meaning, self.feeding.resizing(())
        if meaning.feed:
            colours = dict(rgb=meaning.feed.rgb, mean=meaning.feed.mean, std=meaning.feed.std)
            meaning.feed = replace(resizing, **colours)  # type: ignore[arg-type]
        if meaning.program:
            meaning.program = replace(meaning.program, feed=meaning.feed or resizing)
        return self.fed_samples

    def _require_files(self) -> None:
        build = self.first_build.build
        for file in (build.onnx_file, *(file for row in build.calibration for file in row)):
            if not file.is_file():
                raise InputError(f'The script has removed {file}, which the check needs. Let it keep that file.')
        self.run.depend_on('ONNX model', build.onnx_file)


def _described(onnx_file: Path, call: Call, options: PlainOptions) -> RknnModel:
    """Return the inputs of a model in ONNX Runtime, in the shapes of a call. It is never built."""
    values = graph_inputs(load_graph(require_file(onnx_file, 'ONNX model'), weights=False))
    is_open = any(not axis.dim_value for value in values for axis in value.type.tensor_type.shape.dim)
    return RknnModel(
        RknnBuild(
            onnx_file=onnx_file,
            config={},
            load_onnx=dict(input_size_list=list(map(list, call.shapes))) if is_open else {},
            build=dict(do_quantization=False),
            inference=dict(data_format='nchw'),
            model_input=ModelInput().overridden(options.model_input),
        )
    )
