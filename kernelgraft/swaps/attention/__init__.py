"""The parts of attention: its projections, RoPE, sinks and output gate."""
