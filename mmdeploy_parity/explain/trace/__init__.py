"""Follow inner tensors through PyTorch and ONNX Runtime side by side. Needs no OpenMMLab package.

The graph is cut at every tensor that a PyTorch module reads or writes. Each stretch between two cuts runs when
PyTorch gets there, so only the tensors that are still needed exist at any moment.
"""
