"""A model's pre- and post-processing as a standalone script."""

from __future__ import annotations

import inspect
import pprint
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jinja2

from mmdeploy_parity.programs import heads, instances, readers
from mmdeploy_parity.programs.feed import OPENCV_INTERPOLATIONS
from mmdeploy_parity.programs.handout.interface import Interface
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.task_program import TaskProgram
from mmdeploy_parity.programs.yolo import heads as yolo_heads

_FUNCTIONS = dict(detection='detect', classification='classify', segmentation='segment', keypoints='estimate_pose')


@dataclass(frozen=True)
class Script:
    """All that ``infer.py`` is made from.

    Attributes:
        model_file: The file that ships. For ONNX Runtime it is ``onnx_file`` too.
        score_threshold: The default of its command line.
    """

    program: Program | TaskProgram
    interface: Interface
    model_file: Path
    onnx_file: Path
    class_names: Sequence[str]
    score_threshold: float = 0.0

    @property
    def kind(self) -> str:
        return self.program.kind if isinstance(self.program, TaskProgram) else 'detection'

    @property
    def function(self) -> str:
        """The name of its function from an image to a result."""
        return _FUNCTIONS[self.kind]

    def source(self, folder: Path) -> str:
        """Return the text for a folder. Models within that folder are found from the script, so it can be moved."""
        environment = jinja2.Environment(
            loader=jinja2.PackageLoader(__package__, '.'),
            trim_blocks=True,
            keep_trailing_newline=True,
            undefined=jinja2.StrictUndefined,
        )
        # Whatever comes from the user goes in as a literal, and so stays text.
        environment.filters['literal'] = lambda value: pprint.pformat(value, width=110, compact=True, sort_dicts=False)
        program, interface, feed = self.program, self.interface, self.program.feed
        own = _detection_values(program, interface) if isinstance(program, Program) else _values(program, interface)
        return environment.get_template(f'{self.kind}.py.jinja').render(
            **own,
            kind=self.kind,
            function=self.function,
            feed=feed,
            pillow=' ' in feed.interpolation,
            interpolation=OPENCV_INTERPOLATIONS.get(feed.interpolation),
            rknn=interface.is_rknn,
            chip_normalises=interface.chip_normalises,
            joins_heads=interface.joins_heads,
            fed_type=interface.dtype(feed),
            operator_library=interface.operator_library,
            model=_from_folder(self.model_file, folder),
            onnx_model=_from_folder(self.onnx_file, folder),
            classes=list(map(str, self.class_names)),
            score_threshold=self.score_threshold,
        )


def _from_folder(file: Path, folder: Path) -> str:
    return file.relative_to(folder).as_posix() if file.is_relative_to(folder) else str(file)


def _values(program: TaskProgram, interface: Interface) -> dict[str, Any]:
    values = dict(box=program.box, settings=program.settings, reader=program.read.__name__, needs_area=True)
    return dict(values, outputs=interface.onnx_outputs, functions=_sources([program.read]))


def _detection_values(program: Program, interface: Interface) -> dict[str, Any]:
    head, settings = program.head, program.head.settings if program.head else {}
    has_own_masks = interface.mask_threshold is not None
    wanted: list[Callable] = [head.decode] if head else []
    wanted += [heads.suppress] * (program.reading.nms_iou is not None)
    wanted += [instances.keypoints_in_image] * ('keypoints' in settings)
    wanted += [instances.mask_from_prototypes, instances.whole_masks] * ('prototypes' in settings)
    wanted += [instances.mask_from_box, instances.mask_from_input, instances.whole_masks] * has_own_masks
    masks = has_own_masks or 'prototypes' in settings
    return dict(
        head=head,
        settings=settings,
        reading=program.reading,
        functions=_sources(wanted),
        outputs=interface.onnx_outputs if head else ['dets', 'labels', 'masks'][: 2 + has_own_masks],
        clip=interface.clip,
        masks=masks,
        mask_threshold=interface.mask_threshold,
        keypoints='keypoints' in settings,
        needs_area=masks,
        box=None,
    )


def _sources(wanted: Sequence[Callable]) -> list[str]:
    """Return the source of some standalone functions, and of those that they call."""
    members = (item for module in (heads, yolo_heads, instances, readers) for item in vars(module).items())
    sources = {name: inspect.getsource(member) for name, member in members if inspect.isfunction(member)}
    needed = [function.__name__ for function in wanted]
    for name in needed:
        called = re.findall(r'(?<![\w.])(\w+)\(', sources[name])
        needed += [other for other in sources if other in called and other not in needed]
    return [source for name, source in sources.items() if name in needed]
