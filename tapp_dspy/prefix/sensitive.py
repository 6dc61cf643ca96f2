"""Keyword filters for abusive text, which a prefix would send with every request."""

import re

_SENSITIVE_TOPIC = re.compile(
    r"toxi[cf]|\bhate|\babus|stereotyp|offensive|obscen|profan|insult|harass|racis[mt]|sexis[mt]"
    r"|\bsexual|pornograph|\bslurs?\b",
    re.IGNORECASE,
)
# Social media, debate forums (afs) and bias probes contain abuse regardless of the task.
_SENSITIVE_SOURCE = re.compile(
    r"social media|twitter|tweet|reddit|\bafs\b|_bias|winomt|equity.evaluation", re.IGNORECASE
)
_PROFANITY = re.compile(
    r"fuck|\b(?:(?:bull)?shit|bitch|asshole|bastard|cunt|whore|slut|nigg[ae]|fag(?:got)?s?\b"
    r"|retard(?:s|ed)?\b|rap(?:e[ds]?|ists?)\b|porn)",
    re.IGNORECASE,
)


def is_sensitive_topic(*descriptions: str) -> bool:
    """Return whether any of a task's `descriptions` mentions abuse, hate or stereotypes."""
    return any(_SENSITIVE_TOPIC.search(text.replace("_", " ")) for text in descriptions)


def is_sensitive_source(*sources: str) -> bool:
    """Return whether any of a SuperNI task's domains and `sources` often has abusive text."""
    return is_sensitive_topic(*sources) or any(map(_SENSITIVE_SOURCE.search, sources))


def contains_profanity(*texts: str) -> bool:
    """Return whether any of `texts` contains a common English profanity."""
    return any(map(_PROFANITY.search, texts))
