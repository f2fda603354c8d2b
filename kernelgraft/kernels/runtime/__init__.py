"""What every op shares: device limits, launch plans, row layout, dispatch and jit helpers."""
