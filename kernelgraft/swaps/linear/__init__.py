"""Linear layers, whose products are made without calling their modules."""
