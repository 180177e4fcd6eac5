"""A feed's resize as a few lines of Python, for the calling code in a report."""

from __future__ import annotations

from mmdeploy_parity.programs.feed import OPENCV_INTERPOLATIONS, Feed


def resizing_code(feed: Feed) -> list[str]:
    """Return the lines that bring ``image`` to the input's size, for a feed that ``model_input`` describes."""
    width, height = feed.size
    if feed.fit == 'stretch':
        return [f'image = {_resized(feed, f"({width}, {height})")}']
    resized = _resized(feed, '(columns, rows)')
    if feed.crop:
        return [
            f'wanted, given = max(zip(({height}, {width}), image.shape), key=lambda pair: pair[0] / pair[1])',
            'rows, columns = (side * wanted // given for side in image.shape[:2])',
            f'top, left = round((rows - {feed.crop[1]}) / 2), round((columns - {feed.crop[0]}) / 2)',
            f'image = {resized}[top : top + {feed.crop[1]}, left : left + {feed.crop[0]}].copy()',
        ]
    corner = f'({height} - rows) // 2, ({width} - columns) // 2' if feed.anchor == 'centre' else '0, 0'
    return [
        f'scale = min({height} / image.shape[0], {width} / image.shape[1])',
        'rows, columns = (max(round(side * scale), 1) for side in image.shape[:2])',
        f'image, (top, left) = {resized}, ({corner})',
        f'image = cv2.copyMakeBorder(image, top, {height} - rows - top, left, {width} - columns - left,',
        f'                           cv2.BORDER_CONSTANT, value={tuple(map(int, feed.colour or ()))})',
    ]


def _resized(feed: Feed, size: str) -> str:
    library, _, method = feed.interpolation.rpartition(' ')
    if library:
        return f'np.asarray(PIL.Image.fromarray(image).resize({size}, PIL.Image.{method.upper()}))'
    if method == 'bilinear':
        return f'cv2.resize(image, {size})'
    by_size = f'INTER_AREA if {size}[0] < image.shape[1] else cv2.INTER_LINEAR'
    return f'cv2.resize(image, {size}, interpolation=cv2.{OPENCV_INTERPOLATIONS.get(method, by_size)})'
