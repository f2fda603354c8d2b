"""The code of `kernelgraft bench`, as a package of ours, since a contender may bring its own kernelgraft."""

from pathlib import Path

__path__ = [str(Path(__file__).parents[2] / "kernelgraft/commands/bench/timing")]
