"""The outline of a large ONNX file."""

import numpy as np
import onnx
from onnx import helper, numpy_helper

from mmdeploy_parity.models.onnx import graph_precision
from mmdeploy_parity.models.outline import has_external_data, load_outline


def save(file, dtype, **options):
    weights = numpy_helper.from_array(np.zeros(9_000_000, dtype), 'weights')
    nodes, outputs = [helper.make_node('Neg', ['weights'], ['y'])], [onnx.ValueInfoProto(name='y')]
    onnx.save(helper.make_model(helper.make_graph(nodes, 'large', [], outputs, [weights])), file, **options)


def test_it_lacks_the_values_and_follows_the_file(tmp_path):
    file = tmp_path / 'model.onnx'
    for dtype, precision in ((np.float32, 'fp32'), (np.float16, 'fp16')):
        save(file, dtype)
        outline = load_outline(file)
        assert (graph_precision(outline), outline.ByteSize() < 1000, has_external_data(file)) == (
            precision,
            True,
            False,
        )
    save(file, np.float32, save_as_external_data=True)
    assert has_external_data(file)
