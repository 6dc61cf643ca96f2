"""Demonstrations, the four selection rules, pools and prefix files. Needs no model and no DSPy."""
