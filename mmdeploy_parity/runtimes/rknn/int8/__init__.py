"""An emulation of int8 in PyTorch, and the ranking of tensors by it. It guides searches, and gives no verdict."""
