"""What we know of other libraries, a file for each. None of them is imported just to be recognised."""
