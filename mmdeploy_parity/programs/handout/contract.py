"""A model's input and outputs in words."""

from __future__ import annotations

from mmdeploy_parity.programs import wording
from mmdeploy_parity.programs.feed import Feed
from mmdeploy_parity.programs.handout.interface import Interface
from mmdeploy_parity.programs.program import Program
from mmdeploy_parity.programs.task_program import TaskProgram
from mmdeploy_parity.results.explanation import Attachment

CONTRACT_TITLE = 'Input and output contract'
_DETS = "dets holds x1, y1, x2, y2 in the input's pixels, and the score. Drop the rows that score 0"
_LAST_CLIPS = dict(image='clip to the image', zero='set negative coordinates to 0')


def contract(program: Program | TaskProgram, interface: Interface) -> Attachment:
    lines = [*_input_lines(program, interface), f'Outputs: {", ".join(interface.outputs)}']
    lines += _detection_lines(program, interface) if isinstance(program, Program) else [f'  {program.layout}']
    if interface.operator_library:
        lines.append(f'Operators: for {", ".join(interface.operators)}, register {interface.operator_library}')
    return Attachment(title=CONTRACT_TITLE, text='\n'.join(lines))


def _input_lines(program: Program | TaskProgram, interface: Interface) -> list[str]:
    feed, (width, height) = program.feed, interface.shape or ('width', 'height')
    layout = f'NHWC [1, {height}, {width}, 3]' if interface.is_rknn else f'NCHW [1, 3, {height}, {width}]'
    normalising = wording.normalising(feed)
    if interface.chip_normalises:
        normalising = f'leave the pixels at 0 to 255: the model itself will {normalising}'
    if isinstance(program, TaskProgram) and program.box:
        sizing = [f"  Size: enlarge the box by {program.box.padding:g}, give it the input's proportions, and warp it"]
    else:
        sizing = _sizing_lines(feed)
    heading = f'Input: {interface.input}, {layout}, {interface.dtype(feed)}, {wording.colours(feed)}'
    return [heading, *sizing, f'  Values: {normalising}']


def _sizing_lines(feed: Feed) -> list[str]:
    return [
        f'  Size: {wording.resizing(feed)}' + ('' if feed.fit == 'none' else f', by {wording.filtering(feed)}'),
        *([] if feed.refit == 'none' else [f'  Then: {wording.refitting(feed)}']),
        f'  Padding: {wording.padding(feed)}',
    ]


def _detection_lines(program: Program, interface: Interface) -> list[str]:
    head, reading = program.head, program.reading
    held = f'They hold {head.layout}' if head else _DETS
    selection = 'NMS is done'
    if head and reading.nms_iou is not None:
        scope = 'across classes' if reading.class_agnostic else 'within each class'
        most = f', at most {reading.max_count} boxes' if reading.max_count else ''
        selection = f'scores from {head.settings["score_thr"]:g}, NMS {scope} at IoU {reading.nms_iou:g}{most}'
    way_back = ', then '.join(_way_back(program.feed, interface.clip)) or 'in the pixels of the image as they are'
    return [f'  {held}', f'  Selection: {selection}', f'  Boxes: {way_back}', '  Labels: from 0']


def _way_back(feed: Feed, clip: str | None) -> list[str]:
    steps = []
    if clip == 'canvas':
        steps.append(f'clip to the {"input without its padding to a multiple" if feed.canvas else "resized image"}')
    if feed.crop:
        steps.append('add what was cut off at the left and the top')
    if feed.anchor != 'top left':
        steps.append('subtract the padding at the left and the top')
    if feed.rounding == 'twice':
        steps.append('divide by the ratio of the first resize')
    elif feed.fit != 'none':
        steps.append('divide by resized size / image size, in x and in y')
    return [*steps, _LAST_CLIPS[clip]] if clip in _LAST_CLIPS else steps
