"""A user's unmodified script: run it, watch it, and work out what it does around its model."""
