"""The module behind net.onnx. Run this file under torch 2.9 or later, with onnxscript, to export it again."""

from pathlib import Path

import onnx
import torch
from torch import nn

FILE = Path(__file__).with_suffix('.onnx')


class Block(nn.Module):
    """The exporter merges its padding and its norm into the convolution, and it calls one activation twice."""

    def __init__(self):
        super().__init__()
        self.pad, self.conv, self.norm = nn.ZeroPad2d(1), nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3)
        self.act, self.mix = nn.LeakyReLU(0.1), nn.Conv2d(3, 3, 1)

    def forward(self, x):
        return self.act(self.mix(self.act(self.norm(self.conv(self.pad(x))))) + x)


def net():
    module = nn.Sequential(Block(), Block(), nn.Upsample(scale_factor=2, mode='bilinear'))
    # No seed is sure to give the same weights in every version of torch.
    for number, weight in enumerate(module.parameters()):
        weight.data = torch.arange(weight.numel()).add(number).sin().view_as(weight) / 2
    return module.eval()


if __name__ == '__main__':
    model = torch.onnx.export(net(), (torch.zeros(1, 3, 8, 8),), dynamo=True).model_proto
    for node in model.graph.node:
        kept = [entry for entry in node.metadata_props if entry.key != 'pkg.torch.onnx.stack_trace']
        del node.metadata_props[:]
        node.metadata_props.extend(kept)
    onnx.save(model, FILE)
