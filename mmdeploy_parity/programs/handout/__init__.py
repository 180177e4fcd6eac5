"""What the user is given to call a model: its contract, and ``infer.py``."""
