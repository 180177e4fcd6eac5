"""A detector in mmdeploy's C++ SDK."""
