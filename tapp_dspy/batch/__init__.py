"""Applies a module to every row of a table. This is the implementation of `tapp run`."""
