"""What ``mmdeploy-parity run`` does."""
