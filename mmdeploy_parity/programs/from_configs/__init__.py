"""Read the correct program from mmdeploy's configs."""
