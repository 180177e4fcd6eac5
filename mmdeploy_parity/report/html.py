"""The report as one HTML file that needs no network and no script."""

from __future__ import annotations

import base64
import math
from functools import lru_cache, partial
from pathlib import Path

import jinja2

from mmdeploy_parity.report import charts, distribution, headlines, wording
from mmdeploy_parity.report.advice import next_step
from mmdeploy_parity.report.text import percent, printable, shell_command
from mmdeploy_parity.results.detections import BoxResult, SampleResult
from mmdeploy_parity.results.report import Report

_MIN_ZOOM_SIDE_PX = 48


def render_html(report: Report, folder: Path) -> str:
    """Draw the page. ``folder`` holds the thumbnails that the report names."""

    def embed(thumbnail: str) -> str:
        file = folder / 'run' / 'thumbnails' / Path(thumbnail).name
        return f'data:image/jpeg;base64,{base64.b64encode(file.read_bytes()).decode()}' if file.is_file() else ''

    def class_name(label: int) -> str:
        return report.class_names[label] if 0 <= label < len(report.class_names) else f'class {label}'

    plots = partial(distribution.histograms, folder=folder)
    page = _environment().get_template('report.html')
    return page.render(
        report=report, embed=embed, class_name=class_name, histograms=plots, max_plotted=distribution.MAX_IMAGES
    )


def differences(sample: SampleResult) -> list[BoxResult]:
    """Return the boxes that disagree, lone ones first and then by their shift."""
    boxes = [box for box in sample.boxes if box.outcome not in ('matched', 'borderline')]
    return sorted(boxes, key=lambda box: (box.shift_px is not None, -_shift(box)))


def _shift(box: BoxResult) -> float:
    return max(box.shift_px or 0, box.point_shift_px or 0)


def zoom_window(sample: SampleResult) -> tuple[float, float, float] | None:
    """Return ``(x, y, side)`` of a square in which the worst difference shows, however large its box is."""
    worst = max(differences(sample), key=lambda box: (box.outcome == 'shifted') * _shift(box), default=None)
    if worst is None:
        return None
    if worst.points and _shift(worst) > (worst.shift_px or 0):
        x1, y1, x2, y2 = max(worst.points, key=lambda point: math.dist(point[:2], point[2:]))
        centre, side = ((x1 + x2) / 2, (y1 + y2) / 2), max(_MIN_ZOOM_SIDE_PX, 2 * _shift(worst))
    elif worst.reference and worst.converted:
        ours, theirs = worst.reference.corners, worst.converted.corners
        shifts = [abs(a - b) for a, b in zip(ours, theirs)]
        x, y = max(0, 2, key=shifts.__getitem__), max(1, 3, key=shifts.__getitem__)
        centre = (ours[x] + theirs[x]) / 2, (ours[y] + theirs[y]) / 2
        side = max(_MIN_ZOOM_SIDE_PX, 4 * max(shifts))
    else:
        x1, y1, x2, y2 = next(box.corners for box in (worst.reference, worst.converted) if box)
        centre = (x1 + x2) / 2, (y1 + y2) / 2
        side = max(_MIN_ZOOM_SIDE_PX, 1.4 * (x2 - x1), 1.4 * (y2 - y1))
    return centre[0] - side / 2, centre[1] - side / 2, side


@lru_cache(maxsize=1)
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader('mmdeploy_parity.report'),
        autoescape=True,
        finalize=lambda value: printable(value) if type(value) is str else value,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(
        wording=wording,
        headlines=headlines,
        percent=percent,
        next_step=next_step,
        differences=differences,
        zoom_window=zoom_window,
        shell=shell_command,
        charts=charts,
    )
    return environment
