"""Measurements of answer quality against stock DSPy and other peers."""
