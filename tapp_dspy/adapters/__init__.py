"""From a DSPy signature to prompts, and from replies or scores to typed values."""
