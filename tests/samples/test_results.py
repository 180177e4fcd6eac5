"""Which test image each id of a results file stands for."""

from pathlib import Path

import pytest

from mmdeploy_parity.errors import InputError
from mmdeploy_parity.samples.images import ImageSample
from mmdeploy_parity.samples.results import read_results
from tests.programs.apps import write_results


def read(folder, names, ids):
    entries = [dict(image_id=image_id, category_id=0, bbox=[0, 0, 9, 9], score=0.9) for image_id in ids]
    samples = [ImageSample(Path(name), name) for name in names]
    return read_results(write_results(folder, entries), samples, None, {0: 0})


@pytest.mark.parametrize(
    ('names', 'ids', 'found'),
    [
        (['000139.jpg', '000285.jpg'], [139, 632], ['000139.jpg']),
        (['00.jpg', '01.jpg'], [0, 1.0], ['00.jpg', '01.jpg']),
        (['01.jpg', '1.jpg'], [1], ['1.jpg']),
    ],
)
def test_a_number_stands_for_the_file_that_has_it(names, ids, found, tmp_path):
    assert list(read(tmp_path, names, ids).detections) == found


@pytest.mark.parametrize(
    ('ids', 'words'), [([1, 2, 3], 'may count the images'), (['day/0.jpg', 'night/0.jpg'], 'either could be')]
)
def test_ids_that_could_stand_for_other_images_are_refused(ids, words, tmp_path):
    with pytest.raises(InputError, match=words):
        read(tmp_path, ['0.jpg', '1.jpg', '2.jpg'], ids)
