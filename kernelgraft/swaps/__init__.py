"""What runs in place of each kind of module."""
