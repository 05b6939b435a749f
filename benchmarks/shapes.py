"""The sizes of Qwen3.5's published models, as arguments of transformers' `Qwen3_5TextConfig`."""

_NAMES = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("linear_num_key_heads", "linear_num_value_heads", "vocab_size"),
)
_SIZES = {
    "0.8B": (1024, 3584, 24, 8, 2, 16, 16, 248320),
    "4B": (2560, 9216, 32, 16, 4, 16, 32, 248320),
    "tiny": (64, 64, 4, 2, 1, 1, 2, 256),  # Only for trying a benchmark out.
}
QWEN3_5 = {name: dict(zip(_NAMES, sizes, strict=True)) for name, sizes in _SIZES.items()}
