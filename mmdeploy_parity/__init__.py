"""Check that a converted model still gives the results it gave in PyTorch."""

__version__ = '0.1.0'
