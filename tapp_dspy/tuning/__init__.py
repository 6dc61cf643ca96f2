"""FLAN instruction tuning: trains on a mixture of tasks, and saves a model for `local/DIR`."""
