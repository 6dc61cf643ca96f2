"""Named models and their deployments, from tapp.toml or a LiteLLM model list."""
