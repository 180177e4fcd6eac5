"""Find where a converted model departs from PyTorch, and why."""
