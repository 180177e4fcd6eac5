"""Find the faults of a user's program by imitating it."""
