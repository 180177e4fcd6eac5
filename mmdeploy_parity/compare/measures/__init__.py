"""The measure of each task that has one result for each sample."""
