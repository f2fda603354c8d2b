"""What each layer keeps for the backward pass, and what it recomputes."""
