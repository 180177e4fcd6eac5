"""A feed's steps in words."""

from __future__ import annotations

from collections.abc import Sequence

from mmdeploy_parity.programs.feed import AREA_OR_BILINEAR, Feed, Fit

_ROUNDINGS = {
    'down': 'down',
    'half to even': 'to the nearest, and halves to even',
    'twice': 'to the nearest, and then scale the original to fit that size in the same way',
}


def numbers(values: Sequence[float]) -> str:
    return f'{values[0]:g}' if len(set(values)) == 1 else f'({", ".join(f"{value:g}" for value in values)})'


def colours(feed: Feed) -> str:
    return 'RGB' if feed.rgb else 'BGR'


def resizing(feed: Feed) -> str:
    if feed.fit == 'none':
        return 'keep the size'
    width, height = feed.size
    if feed.fit == 'stretch':
        return f'stretch to {width}x{height}'
    if feed.fit == 'cover':
        return f'scale in proportion to cover {width}x{height}, with the longer edge rounded down'
    limit = f'to fit {width}x{height}'
    if feed.fit == 'edges' and width != height:
        limit = f'to a long edge of at most {max(feed.size)} and a short one of at most {min(feed.size)}'
    return f'{_scaling(feed.fit)} {limit}, with edges rounded {_ROUNDINGS.get(feed.rounding, "to the nearest")}'


def refitting(feed: Feed) -> str:
    rounding = _ROUNDINGS['half to even']
    return f"{_scaling(feed.refit)} to fit the padded size, with edges rounded {rounding}, by OpenCV's bilinear"


def _scaling(fit: Fit) -> str:
    return 'shrink a larger image in proportion' if fit == 'shrink inside' else 'scale in proportion'


def filtering(feed: Feed) -> str:
    if ' ' in feed.interpolation:
        return f"Pillow's {feed.interpolation.split()[1]}"
    method = 'area to shrink and bilinear to enlarge,' if feed.interpolation == AREA_OR_BILINEAR else feed.interpolation
    return f"OpenCV's {method} on {'floats' if feed.resizes_floats else '8-bit pixels'}"


def padding(feed: Feed) -> str:
    if feed.crop:
        return f'add no padding, and cut {feed.crop[0]}x{feed.crop[1]} from the centre'
    value = f'{feed.pad_value or 0:g} after normalising'
    colour = value if feed.colour is None else f'the BGR colour {numbers(feed.colour)} before normalising'
    steps = []
    if feed.canvas == 'next multiple':
        steps.append(f'to the next higher multiple of {feed.divisor} with {colour}')
    elif feed.canvas:
        steps.append(f'to {"a square" if feed.canvas == "square" else "x".join(map(str, feed.canvas))} with {colour}')
    if feed.divisor > 1 and feed.canvas != 'next multiple':
        steps.append(f'to a multiple of {feed.divisor} with {colour if feed.pad_value is None else value}')
    sides = {'top left': 'at the right and the bottom', 'bottom right': 'at the left and the top'}
    return f'pad {sides.get(feed.anchor, "on all sides")} {", then ".join(steps)}' if steps else 'add no padding'


def normalising(feed: Feed) -> str:
    if not feed.normalises:
        return 'leave the pixels at 0 to 255'
    subtraction = f'subtract {numbers(feed.mean)} and ' if any(feed.mean) else ''
    return f'{subtraction}divide by {numbers(feed.std)}'
