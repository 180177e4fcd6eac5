import numpy as np

from mmdeploy_parity.detections import Detections, Mask
from mmdeploy_parity.store.arrays import save_arrays
from mmdeploy_parity.store.detections import load_detections, pack_detections


def plain(found):
    if found is None:
        return None
    masks = None if found.masks is None else [mask.edges.tolist() for mask in found.masks]
    arrays = [(array.dtype, array.shape, array.tobytes()) for array in (found.boxes, found.scores, found.labels)]
    return arrays, masks, found.finite, plain(found.suppressed)


def test_detections_come_back_bit_for_bit(tmp_path):
    random = np.random.default_rng(0)

    def some(count, **more):
        return Detections(
            random.random((count, 4), np.float32), random.random(count, np.float32), np.arange(count), **more
        )

    masks = tuple(Mask.from_bitmap(random.random((5, 7)) < share) for share in (0, 0.5, 1))
    stored = {
        'empty.jpg': Detections(),
        'dir/图 1.jpg': some(3, masks=masks, suppressed=some(2)),
        'no masks found.jpg': some(0, masks=()),
        'nan.jpg': some(1, finite=False),
    }
    stored['nan.jpg'].scores[0] = np.nan
    for content in (stored, {}):
        save_arrays(tmp_path / 'run.npz', pack_detections(content).items())
        loaded = load_detections(tmp_path / 'run.npz')
        assert list(loaded) == list(content)
        assert list(map(plain, loaded.values())) == list(map(plain, content.values()))
