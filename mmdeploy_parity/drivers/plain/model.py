"""Bring an ONNX file, its settings and its samples together, and settle what its outputs mean."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Union

from mmdeploy_parity.check.run import Run
from mmdeploy_parity.drivers.plain.decoder_check import warn_of_misplaced_boxes
from mmdeploy_parity.drivers.plain.options import PlainOptions
from mmdeploy_parity.drivers.plain.yolo import SAMPLES_OBSERVED, Yolo, read_metadata
from mmdeploy_parity.drivers.simulate import load_build
from mmdeploy_parity.drivers.tensor_samples import FileSamples, Inputs
from mmdeploy_parity.errors import InputError, RunnerError, describe, log_error
from mmdeploy_parity.models.engine import Engine
from mmdeploy_parity.models.onnx import OnnxEngine, graph_inputs, load_graph
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.model_input import ModelInput
from mmdeploy_parity.programs.yolo.observation import Metadata
from mmdeploy_parity.runtimes.rknn.toolkit.build import RknnBuild
from mmdeploy_parity.runtimes.rknn.toolkit.model import RknnModel
from mmdeploy_parity.samples.arrays import input_size
from mmdeploy_parity.settings import ParitySettings
from mmdeploy_parity.tasks.meaning import Meaning
from mmdeploy_parity.tasks.tensors import TensorSample

RknnSettings = Union[str, Path, Mapping[str, Any], None]


@dataclass(frozen=True)
class PlainModel:
    """An ONNX file with samples from files.

    Attributes:
        built: Its build. Without RKNN settings it only describes the inputs, and is never built.
        host_normalises: Whether the settings leave a mean and std that were only assumed to the user's program.
        stated: What the user says of its input. ``implied`` holds the keys that its convention adds.
    """

    built: RknnModel
    engine: OnnxEngine
    inputs: Inputs
    files: FileSamples
    meaning: Meaning
    host_normalises: bool = False
    stated: ModelInput = field(default_factory=ModelInput)
    implied: Mapping[str, Any] = field(default_factory=dict)

    @property
    def known(self) -> ModelInput:
        return self.stated.with_defaults(self.implied)

    @property
    def knows_resize(self) -> bool:
        return 'resize' in {*self.stated.model_fields_set, *self.implied}

    def filled_in(self, own: Mapping[str, Any]) -> ModelInput:
        """Return what is known of its input, with a script's own way for the rest."""
        return _filled_in(self.stated, self.implied, own)


def open_plain_model(
    run: Run,
    onnx_file: Path,
    rknn: RknnSettings,
    options: PlainOptions,
    settings: ParitySettings,
    sources: Sequence[str | Path],
    fed: Sequence[str] = (),
) -> PlainModel:
    """Read and check all that a run depends on. Raises `InputError`."""
    built = load_build(run, onnx_file, rknn, options.model_input) if rknn else _unbuilt(onnx_file, options)
    return open_build(run, built, Inputs.find(sources, built.input_names, settings.image_root), options, settings, fed)


def open_build(
    run: Run,
    built: RknnModel,
    inputs: Inputs,
    options: PlainOptions,
    settings: ParitySettings,
    fed: Sequence[str] = (),
    *,
    own_input: Mapping[str, Any] | None = None,
) -> PlainModel:
    """Likewise, once the build and the samples are found.

    Args:
        own_input: The keys of ``model_input`` that a script was seen to follow. They fill in what is not known.
    """
    metadata = _metadata_of(built.build.onnx_file)
    run.report.class_names = metadata.class_names
    try:
        engine = OnnxEngine(built.whole)
    except RunnerError as error:
        raise InputError(f'{built.build.onnx_file} cannot serve as the reference. {describe(error)}') from error
    yolo = _recognise(engine, built, inputs, metadata, options)
    implied, stated = yolo.implied if yolo else {}, built.build.model_input
    if own_input or yolo:
        built = RknnModel(built.build.model_copy(update={'model_input': _filled_in(stated, implied, own_input or {})}))
    files = FileSamples(run, built, inputs, fed, warns=not own_input)
    if yolo:
        meaning = _meaning_of_yolo(run, built, files, yolo, is_watched=bool(own_input))
    else:
        meaning = meaning_of(run, options, engine, files.samples, metadata)
    host_normalises = _leaves_division_to_host(run, built, implied, warns=not (fed or own_input))
    plain = PlainModel(built, engine, inputs, files, meaning, host_normalises, stated, implied)
    plain.meaning.feed = plain.files.feed
    run.depend_on('decoder', plain.meaning.file)
    _prepare_scoring(run, plain, settings)
    if plain.meaning.task == 'detection' and plain.meaning.has_decoder and inputs.are_pictures:
        warn_of_misplaced_boxes(run, plain.meaning, engine, plain.files.samples, built.build.model_input)
    return plain


def meaning_of(
    run: Run, options: PlainOptions, engine: Engine, samples: Sequence[TensorSample], metadata: Metadata
) -> Meaning:
    """Return what the outputs mean, for samples whose preprocessing is settled already."""
    if not options.is_built_in:
        return Meaning(options.task, options.decode)
    rows = [sample.inputs() for sample in run.usable(samples)[:SAMPLES_OBSERVED]]
    yolo = Yolo.from_arrays(engine, rows, metadata, options)
    run.report.assumed = yolo.assumptions(0)
    return Meaning('detection', program=yolo.program(Feed()))


def _recognise(
    engine: OnnxEngine, built: RknnModel, inputs: Inputs, metadata: Metadata, options: PlainOptions
) -> Yolo | None:
    """Return the YOLO model that takes these pictures, if a built-in decoder is to serve."""
    if options.is_built_in and len(built.shapes) > 1:
        raise InputError(
            'The built-in decoders serve one input shape. With dynamic_input, give --decode FILE.py:FUNCTION.'
        )
    may_be_yolo = options.recognises and options.task is None and len(built.shapes) == 1
    if not (inputs.are_pictures and (options.is_built_in or may_be_yolo)):
        return None
    try:
        return Yolo.from_pictures(engine, built, inputs, metadata, replace(options, task='detection'))
    except InputError as error:
        if options.is_built_in:
            raise
        log_error(error)
        return None


def _filled_in(stated: ModelInput, implied: Mapping[str, Any], own: Mapping[str, Any]) -> ModelInput:
    """A convention outranks a script's own way, but for the place of the image in a letterbox, which is free."""
    known, own = dict(implied), dict(own)
    if str(known.get('resize')).startswith('letterbox') and str(own.get('resize')).startswith('letterbox'):
        del known['resize']
    if stated.with_defaults(implied).states_normalisation:
        own = {key: value for key, value in own.items() if key not in ('mean', 'std')}
    return stated.with_defaults({**own, **known})


def _meaning_of_yolo(run: Run, built: RknnModel, files: FileSamples, yolo: Yolo, *, is_watched: bool) -> Meaning:
    model_input = built.build.model_input
    program = yolo.program(files.feed or model_input.resizing(input_size(built.ports[0].shape)))
    if is_watched and 'resize' in yolo.implied:
        yolo = replace(yolo, implied=dict(yolo.implied, resize=model_input.resize))
    run.report.assumed = yolo.assumptions(model_input.pad_value)
    return Meaning('detection', program=program)


def _leaves_division_to_host(run: Run, built: RknnModel, implied: Mapping[str, Any], *, warns: bool) -> bool:
    config = built.build.config
    on_host = implied.get('std', [1]) != [1] and not (config.get('mean_values') or config.get('std_values'))
    if on_host and config and warns:
        run.notice(
            'The RKNN settings have no std_values, so your program must divide the pixels by 255 and feed floats. '
            'To feed uint8 pixels, set std_values=[[255, 255, 255]].'
        )
    return on_host


def _metadata_of(onnx_file: Path) -> Metadata:
    return read_metadata(load_graph(onnx_file, weights=False))


def _unbuilt(onnx_file: Path, options: PlainOptions) -> RknnModel:
    """Return the description of a model's inputs. An open height and width are those of ``model_input.size``."""
    model_input, arguments = ModelInput().overridden(options.model_input), {}
    first, *others = graph_inputs(load_graph(onnx_file, weights=False))
    if not others and not all(axis.dim_value for axis in first.type.tensor_type.shape.dim):
        arguments = dict(input_size_list=[list(picture_shape(model_input.size or _metadata_of(onnx_file).size))])
    build = dict(do_quantization=False)
    return RknnModel(
        RknnBuild(onnx_file=onnx_file, config={}, load_onnx=arguments, build=build, model_input=model_input)
    )


def picture_shape(size: Sequence[int] | None) -> tuple[int, ...]:
    if size is None:
        raise InputError("The model does not fix its input's size. State it in model_input, as size=[height, width].")
    return 1, 3, size[0], size[-1]


def _prepare_scoring(run: Run, plain: PlainModel, settings: ParitySettings) -> None:
    annotations, meaning = plain.inputs.annotations, plain.meaning
    meaning.score_threshold = settings.score_threshold
    if annotations and meaning.task == 'detection':
        from mmdeploy_parity.tasks.detection.accuracy import Scorer  # Only mAP needs pycocotools.

        run.depend_on('annotations', annotations.file)
        meaning.scorer = Scorer(annotations, run.report.class_names)
        if meaning.scorer.evaluator.notice:
            run.notice(meaning.scorer.evaluator.notice)
    elif annotations:
        run.notice(f'{annotations.file.name} gives only the images. mAP needs --task detection.')
    require_labels(settings, meaning)


def require_labels(settings: ParitySettings, meaning: Meaning) -> None:
    if settings.max_map_drop is not None and meaning.scorer is None:
        raise InputError('max_map_drop needs annotations. Give a COCO file as the samples, and the task detection.')
