"""The runners of the ladder. A runner takes a sample and returns plain arrays."""
