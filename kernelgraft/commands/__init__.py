"""The commands of `kernelgraft`, a folder for each."""
