"""``--fix``: one loop, and a `Conversion` for each kind of thing that it can change."""
