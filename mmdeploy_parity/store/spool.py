"""Arrays for many samples, of which only a few megabytes stay in memory."""

from __future__ import annotations

import io
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, MutableMapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

Arrays = Sequence[np.ndarray]
T = TypeVar('T')

_MEMORY_BYTES = 4 << 20


class _Place(NamedTuple):
    offset: int
    dtype: np.dtype
    shape: tuple[int, ...]


class Spool(Sequence[Arrays]):
    """A list of each sample's arrays. Its file has no name, so not even a killed process leaves it behind."""

    def __init__(self, rows: Iterable[Arrays] = ()):
        self._file = tempfile.SpooledTemporaryFile(_MEMORY_BYTES)  # noqa: SIM115 - it lives as long as the spool
        self._places: list[list[_Place]] = []
        weakref.finalize(self, self._file.close)
        for row in rows:
            self.append(row)

    def append(self, row: Arrays) -> None:
        places = []
        for array in row:
            places.append(_Place(self._file.seek(0, io.SEEK_END), array.dtype, array.shape))
            self._file.write(array.tobytes())
        self._places.append(places)

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return list(map(self._read, self._places[index]))

    def _read(self, place: _Place) -> np.ndarray:
        self._file.seek(place.offset)
        content = self._file.read(int(np.prod(place.shape)) * place.dtype.itemsize)
        return np.frombuffer(content, place.dtype).reshape(place.shape).copy()


class Mapped(Sequence[T]):
    """``map`` as a list. Each item is computed when it is read, and not kept."""

    def __init__(self, function: Callable[[Any], T], items: Sequence):
        self._function = function
        self._items = items

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[position] for position in range(len(self))[index]]
        return self._function(self._items[index])

    def __iter__(self) -> Iterator[T]:
        return map(self._function, self._items)


class SpoolByName(MutableMapping[str, Arrays]):
    """A spool whose rows are found by the sample's name."""

    def __init__(self) -> None:
        self._rows = Spool()
        self._positions: dict[str, int] = {}

    def __setitem__(self, name: str, row: Arrays) -> None:
        self._rows.append(row)
        self._positions[name] = len(self._rows) - 1

    def __getitem__(self, name: str) -> Arrays:
        return self._rows[self._positions[name]]

    def __delitem__(self, name: str) -> None:
        del self._positions[name]

    def __contains__(self, name: object) -> bool:
        return name in self._positions

    def __iter__(self) -> Iterator[str]:
        return iter(self._positions)

    def __len__(self) -> int:
        return len(self._positions)
