"""Repairs that need the toolkit: new calibration, its settings, and mixed precision."""
