"""TAPP for DSPy: one fixed prefix that makes a language model follow instructions."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tapp_dspy.adapters.answer import Answer
    from tapp_dspy.backends.bridge import load_lm
    from tapp_dspy.data.signature_file import load_signature
    from tapp_dspy.errors import TappError
    from tapp_dspy.module import TAPP
    from tapp_dspy.prefix.demo import Demo
    from tapp_dspy.prefix.pools import load_pool
    from tapp_dspy.prefix.prefix import Prefix
    from tapp_dspy.teleprompt.search import Search
    from tapp_dspy.teleprompt.teleprompter import TAPPTeleprompter

__all__ = [
    "TAPP",
    "Answer",
    "Demo",
    "Prefix",
    "Search",
    "TAPPTeleprompter",
    "TappError",
    "load_lm",
    "load_pool",
    "load_signature",
]

# Loaded on first use, so that `tapp --help` does not wait for DSPy.
_MODULES = {
    "TAPP": "module",
    "Answer": "adapters.answer",
    "Demo": "prefix.demo",
    "Prefix": "prefix.prefix",
    "Search": "teleprompt.search",
    "TAPPTeleprompter": "teleprompt.teleprompter",
    "TappError": "errors",
    "load_lm": "backends.bridge",
    "load_pool": "prefix.pools",
    "load_signature": "data.signature_file",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
