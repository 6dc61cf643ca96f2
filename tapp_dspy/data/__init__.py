"""Readers of SuperNI and of user-supplied tables."""
