"""The kinds of swap from which an architecture's table is written."""
