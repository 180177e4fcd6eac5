"""The stages, and the drivers that convert a model and run them."""
