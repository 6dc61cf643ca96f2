"""Compares TAPP with DSPy's own modules and optimizers, on the same data and budget."""

from tapp_dspy.comparison.methods import Method, methods_of
from tapp_dspy.comparison.problems import Problem
from tapp_dspy.comparison.results import Standings
from tapp_dspy.comparison.runner import Comparison

__all__ = ["Comparison", "Method", "Problem", "Standings", "methods_of"]
