"""``doctor``, and the ways in which an installation is known to break."""
