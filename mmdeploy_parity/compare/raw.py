"""What all comparators of plain arrays share."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from mmdeploy_parity.compare.comparator import Comparator
from mmdeploy_parity.store.spool import SpoolByName

Arrays = Sequence[np.ndarray]
# The most that a stored run keeps of one model's outputs. The verdict's figures cover every sample all the same.
MAX_STORED_BYTES = 32 << 20


def are_finite(*arrays: np.ndarray) -> bool:
    return all(np.isfinite(array).all() for array in arrays if array.dtype.kind == 'f')


class ArrayComparator(Comparator[Arrays]):
    """Predictions can be large, so they wait on disk, and a stored run is judged again from its figures."""

    file_prefix = 'tensors_'

    def nothing(self) -> Arrays:
        return []

    def signals(self, prediction: Arrays) -> Arrays:
        return [array for array in prediction if array.dtype.kind in 'fiub']

    def new_predictions(self) -> SpoolByName:
        return SpoolByName()

    def pack(self, predictions: Mapping[str, Arrays]) -> Iterator[tuple[str, np.ndarray]]:
        room = MAX_STORED_BYTES
        for number, row in enumerate(predictions.values()):
            room -= sum(array.nbytes for array in row)
            if room < 0:
                return
            yield from ((f'{number}_{slot}', array) for slot, array in enumerate(row))
