import numpy as np

from mmdeploy_parity.samples.images import find_images, write_image


def test_files_folders_and_globs_give_each_image_once_with_a_name_of_its_own(tmp_path):
    for name in ('a/1.png', 'a/._1.png', 'b [x]/1.png', 'b [x]/图.PNG'):
        write_image(tmp_path / name, np.full((2, 3, 3), 7, np.uint8))
    (tmp_path / 'a/notes.txt').write_text('no image')
    found = find_images([tmp_path / 'a/1.png', tmp_path / 'a/*', tmp_path / 'b [x]', tmp_path])
    assert [sample.name for sample in found] == ['a/1.png', 'b [x]/1.png', 'b [x]/图.PNG']
    assert all((sample.read() == 7).all() for sample in found)
