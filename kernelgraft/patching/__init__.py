"""Swap, probe, undo, report, verify and the Trainer flag. Nothing here knows an architecture."""
