"""A detector's pre- and post-processing as plain NumPy, and the process in which other people's code runs."""
