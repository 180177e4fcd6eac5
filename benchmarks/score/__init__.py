"""How often the product is right: planted faults and healthy runs, beside a plain allclose and a cosine check."""
