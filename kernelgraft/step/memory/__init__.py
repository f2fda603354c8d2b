"""What each layer keeps for the backward pass, recomputes, offloads, or runs in tiles."""
