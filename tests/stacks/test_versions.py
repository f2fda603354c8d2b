import configparser

from packaging.requirements import Requirement
from packaging.version import Version
from support.processes import ROOT

from kernelgraft.installation import OLDEST_TRITON


def versions(lines, operator):
    wanted = [Requirement(line) for line in lines if line and not line.startswith("#")]
    return {r.name: Version(s.version) for r in wanted for s in r.specifier if s.operator == operator}


def test_make_test_oldest_pins_the_oldest_versions_that_are_allowed():
    setup = configparser.ConfigParser()
    setup.read(ROOT / "setup.cfg")
    allowed = versions(setup["options"]["install_requires"].splitlines(), ">=")
    assert "torch" in allowed
    allowed["triton"] = Version(OLDEST_TRITON)
    assert versions((ROOT / "tests/stacks/oldest.txt").read_text().splitlines(), "==") == allowed
