"""What a repaired export puts in the place of torch's functions computes the same."""

import itertools

import torch

from mmdeploy_parity.upstream.export_patches import max_pooling_without_ceil_mode


def test_max_pooling_covers_the_same_cells_without_ceil_mode():
    for kernel, stride, height in itertools.product((2, 3, 5), (1, 2, 3), range(6, 10)):
        for padding in range(kernel // 2 + 1):
            pool, features = torch.nn.MaxPool2d(kernel, stride, padding, ceil_mode=True), torch.randn(1, 2, height, 7)
            expected = pool(features)
            with max_pooling_without_ceil_mode():
                assert torch.equal(pool(features), expected)
