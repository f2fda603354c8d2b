"""The shapes of the randomly initialised models. A new architecture is a new row."""

from typing import Any

SIZES: dict[str, dict[str, Any]] = {
    "tiny": {
        "vocab_size": 1024,
        "hidden_size": 64,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
    },
    "small": {
        "vocab_size": 32768,
        "hidden_size": 1024,
        "intermediate_size": 4096,
        "num_hidden_layers": 16,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
    },
}

# Transformers' model type, then size, then the arguments of its configuration class.
ARCHITECTURES: dict[str, dict[str, dict[str, Any]]] = {
    "nemotron": SIZES,
    "llama": SIZES,
}
