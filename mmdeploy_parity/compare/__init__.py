"""Matching, metrics and verdicts. NumPy and SciPy only."""
