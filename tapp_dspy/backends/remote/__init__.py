"""The back end for servers and hosted models."""
