"""What the example scripts share. Importing this package imports neither Triton nor Transformers."""
