"""The commands of `kernelgraft`, a folder or a file for each."""
