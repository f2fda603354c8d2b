"""Generation: Transformers' own loops, around a packed prefill and decoding steps that are replayed."""
