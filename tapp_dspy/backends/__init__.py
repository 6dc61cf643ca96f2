"""Where prompts are answered: in process, or through LiteLLM."""
