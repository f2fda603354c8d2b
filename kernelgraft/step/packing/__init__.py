"""Which tokens run, who sees whom, and what the outputs hold at the padded positions."""
