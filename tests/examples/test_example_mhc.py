import json

import pytest
import train_mhc
from support import launches
from support.training import example_tolerance


def test_the_kernels_follow_plain_pytorch(tmp_path):
    with launches() as launched:
        train_mhc.main(train_mhc.parse_options(["--steps", "6", "--streams", "3", "--output", str(tmp_path)]))
    assert launched["mhc_stream_gradient"] == 6 * 2
    runs = json.loads((tmp_path / "losses.json").read_text())
    ours, plain = runs["patched"]["losses"], runs["unpatched"]["losses"]
    assert ours == pytest.approx(plain, rel=example_tolerance())
    assert ours[-1] < ours[0] - 0.2
