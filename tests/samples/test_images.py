import os

import numpy as np
import pytest

from mmdeploy_parity.samples.images import UnreadableImageError, find_images, write_image


def test_files_folders_and_globs_give_each_image_once_with_a_name_of_its_own(tmp_path):
    for name in ('a/1.png', 'a/._1.png', 'b [x]/1.png', 'b [x]/图.PNG'):
        write_image(tmp_path / name, np.full((2, 3, 3), 7, np.uint8))
    (tmp_path / 'a/notes.txt').write_text('no image')
    found = find_images([tmp_path / 'a/1.png', tmp_path / 'a/*', tmp_path / 'b [x]', tmp_path])
    assert [sample.name for sample in found] == ['a/1.png', 'b [x]/1.png', 'b [x]/图.PNG']
    assert all((sample.read() == 7).all() for sample in found)


def test_linked_folders_are_followed_once(tmp_path):
    write_image(tmp_path / 'elsewhere/1.png', np.zeros((2, 2, 3), np.uint8))
    (tmp_path / 'data').mkdir()
    (tmp_path / 'data/val').symlink_to(tmp_path / 'elsewhere')
    (tmp_path / 'data/loop').symlink_to(tmp_path / 'data')
    assert [sample.path for sample in find_images([tmp_path / 'data'])] == [tmp_path / 'data/val/1.png']


def test_names_in_gbk_read_properly_and_stay_apart(tmp_path):
    for encoding in ('gbk', 'utf-8'):
        (tmp_path / os.fsdecode('测试.jpg'.encode(encoding))).write_bytes(b'no image')
    found = find_images([tmp_path])
    assert [sample.name for sample in found] == ['测试.jpg', '测试.jpg (2)']
    for sample in found:
        with pytest.raises(UnreadableImageError, match='not an image'):
            sample.read()


@pytest.mark.parametrize('side', [12_500, 60_000])
def test_a_huge_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / 'huge.pgm').write_bytes(b'P5 %d %d 255\n' % (side, side))
    with pytest.raises(UnreadableImageError, match='150,000,000 pixels'):
        find_images([tmp_path])[0].read()
