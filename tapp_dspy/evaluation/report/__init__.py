"""Builds the report of one or more evaluation runs."""
