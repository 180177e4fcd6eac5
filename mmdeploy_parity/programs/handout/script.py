"""A detector's contract in words, and its pre- and post-processing as a standalone script."""

from __future__ import annotations

import inspect
import pprint
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import jinja2

from mmdeploy_parity.programs import heads, wording
from mmdeploy_parity.programs.feed import OPENCV_INTERPOLATIONS, Feed
from mmdeploy_parity.programs.program import Program

_TEMPLATE = Path(__file__).with_name('infer.py.jinja')


@dataclass(frozen=True)
class Interface:
    """How a converted model is called.

    Attributes:
        outputs: Their names.
        is_rknn: Whether it takes NHWC through the board's runtime.
        chip_normalises: Whether it applies mean and std itself.
        clip: What a program has to clip the boxes to, to give PyTorch's: the canvas, the image or zero.
        operators: Those of mmdeploy's own that the graph holds.
        operator_library: The file in which ONNX Runtime finds them.
    """

    input: str
    outputs: Sequence[str]
    shape: tuple[int, int] | None
    is_rknn: bool = False
    chip_normalises: bool = False
    clip: str | None = None
    operators: Sequence[str] = ()
    operator_library: str | None = None

    def dtype(self, feed: Feed) -> str:
        are_pixels = self.chip_normalises or not feed.normalises
        return 'uint8' if self.is_rknn and are_pixels and not feed.resizes_floats else 'float32'


def contract(program: Program, interface: Interface) -> str:
    feed, head, reading = program.feed, program.head, program.reading
    width, height = interface.shape or ('width', 'height')
    layout = f'NHWC [1, {height}, {width}, 3]' if interface.is_rknn else f'NCHW [1, 3, {height}, {width}]'
    normalising = wording.normalising(feed)
    if interface.chip_normalises:
        normalising = f'leave the pixels at 0 to 255: the model itself will {normalising}'
    lines = [
        f'Input: {interface.input}, {layout}, {interface.dtype(feed)}, {wording.colours(feed)}',
        f'  Size: {wording.resizing(feed)}' + ('' if feed.fit == 'none' else f', by {wording.filtering(feed)}'),
        *([] if feed.refit == 'none' else [f'  Then: {wording.refitting(feed)}']),
        f'  Padding: {wording.padding(feed)}',
        f'  Values: {normalising}',
        f'Outputs: {", ".join(interface.outputs)}',
    ]
    if head:
        scope = 'across classes' if reading.class_agnostic else 'within each class'
        most = f', at most {reading.max_count} boxes' if reading.max_count else ''
        lines.append(f'  In NCHW: {head.layout}')
        lines.append(
            f'  Selection: scores from {head.settings["score_thr"]:g}, NMS {scope} at IoU {reading.nms_iou:g}{most}'
        )
    else:
        lines.append("  dets holds x1, y1, x2, y2 in the input's pixels, and the score. Drop the rows that score 0")
        lines.append('  Selection: NMS is done')
    way_back = ['clip to the input without its padding to a multiple'] if interface.clip == 'canvas' else []
    if way_back and feed.canvas is None:
        way_back = ['clip to the resized image']
    way_back += [] if feed.anchor == 'top left' else ['subtract the padding at the left and the top']
    way_back += [] if feed.fit == 'none' else ['divide by resized size / image size, in x and in y']
    way_back += dict(image=['clip to the image'], zero=['set negative coordinates to 0']).get(interface.clip or '', [])
    lines.append(f'  Boxes: {", then ".join(way_back) or "in the pixels of the image as they are"}')
    lines.append('  Labels: from 0')
    if interface.operator_library:
        lines.append(f'Operators: for {", ".join(interface.operators)}, register {interface.operator_library}')
    return '\n'.join(lines)


def script(
    program: Program, interface: Interface, models: Sequence[str], classes: Sequence[str], score_threshold: float
) -> str:
    """Return the source of ``infer.py``.

    Args:
        models: The model's path from the script's folder and, for RKNN, that of its ONNX file.
    """
    environment = jinja2.Environment(trim_blocks=True, keep_trailing_newline=True, undefined=jinja2.StrictUndefined)
    # Whatever comes from the user goes in as a literal, and so stays text.
    environment.filters['literal'] = lambda value: pprint.pformat(value, width=110, compact=True, sort_dicts=False)
    feed, head = program.feed, program.head
    return environment.from_string(_TEMPLATE.read_text(encoding='utf-8')).render(
        feed=feed,
        head=head,
        reading=program.reading,
        functions=_sources([head.decode, heads.suppress]) if head else [],
        pillow=' ' in feed.interpolation,
        interpolation=OPENCV_INTERPOLATIONS.get(feed.interpolation),
        rknn=interface.is_rknn,
        chip_normalises=interface.chip_normalises,
        fed_type=interface.dtype(feed),
        clip=interface.clip,
        operator_library=interface.operator_library,
        model=models[0],
        onnx_model=models[-1],
        classes=list(map(str, classes)),
        score_threshold=score_threshold,
    )


def _sources(wanted: Sequence[Callable]) -> list[str]:
    """Return the source of some functions of `heads`, and of those that they call."""
    sources = {name: inspect.getsource(function) for name, function in inspect.getmembers(heads, inspect.isfunction)}
    needed = [function.__name__ for function in wanted]
    for name in needed:
        needed += [other for other in sources if other not in needed and re.search(rf'\b{other}\(', sources[name])]
    return [sources[name] for name in vars(heads) if name in needed]
