"""A comparison of tensors, in words."""
