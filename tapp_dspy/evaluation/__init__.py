"""Measures the effect of a prefix on a model: conditions, metrics, runs and reports."""
