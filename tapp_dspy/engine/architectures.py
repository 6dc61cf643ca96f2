"""What the engine supports for each `model_type` of a text decoder. Each has an exactness test."""

# These mix tokens only in standard attention, so `ModelRunner` batches them.
ARCHITECTURES = frozenset(
    {"apertus", "exaone4", "gemma", "gemma3_text", "glm4", "gpt2", "gpt_neox", "gptj", "granite"}
    | {"llama", "ministral", "ministral3", "mistral", "olmo2", "olmo3", "opt", "phi", "phi3"}
    | {"qwen2", "qwen3", "smollm3"}
    | {"glm4_moe", "granitemoe", "mixtral", "qwen3_moe"}
)
# These are batched too, but occur only inside multimodal checkpoints.
NESTED_ARCHITECTURES = frozenset({"qwen3_vl_text"})

# These have recurrent layers whose state can be continued by several tokens at once, so
# `TransformersRunner` reuses their prefix. Other recurrent models give wrong results if it does.
HYBRID_ARCHITECTURES = frozenset(
    {"granitemoehybrid", "lfm2", "lfm3", "nemotron_h", "olmo_hybrid", "qwen3_5_moe_text"}
    | {"qwen3_5_text", "qwen3_next", "qwen4_text"}
)
