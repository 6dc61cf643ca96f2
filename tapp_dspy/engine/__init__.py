"""In-process inference, optimized for many requests that share a prefix."""
