"""What spans the layers: dropping the padding, replaying layers as CUDA graphs, and the activation budget."""
