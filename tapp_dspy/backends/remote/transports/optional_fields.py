"""Sends request fields that a server may not support, and omits those that it rejects."""

import re
from collections.abc import Awaitable, Callable

from dspy.utils.exceptions import LMInvalidRequestError, LMProviderError

from tapp_dspy.backends.remote.transports.openai_format import Body
from tapp_dspy.backends.remote.transports.reasoning import REJECTED_FIELD

# Servers also report an unsupported field with these statuses, and then name the field.
_AMBIGUOUS_STATUSES = (403, 500, 501)


class OptionalFields:
    """`rejected` holds the names of the field groups that the server has rejected."""

    def __init__(self) -> None:
        self.rejected: set[str] = set()

    async def post[T](
        self, post: Callable[[Body], Awaitable[T]], body: Body, groups: dict[str, Body]
    ) -> T:
        """Call `post` with `body` and the fields in `groups`, less each group that is rejected."""
        groups = {name: g for name, g in groups.items() if g and name not in self.rejected}
        omitted = None
        while True:
            try:
                result = await post(body | {k: v for g in groups.values() for k, v in g.items()})
            except LMProviderError as error:
                if (omitted := _find_rejected_group(error, groups)) is None:
                    raise
                del groups[omitted]
            else:
                if omitted:  # only this omission is known to have been necessary
                    self.rejected.add(omitted)
                return result


def _find_rejected_group(error: LMProviderError, groups: dict[str, Body]) -> str | None:
    """Return the group that `error` names, or the last of `groups` for any invalid request."""
    is_invalid = type(error) is LMInvalidRequestError
    if not (is_invalid or error.status in _AMBIGUOUS_STATUSES):
        return None
    words = set(re.findall(r"\w+", error.message.partition(" HTTP ")[2].lower()))
    for name, fields in groups.items():
        if words & {name.partition(" ")[0], *fields}:
            return name
    return (
        next(reversed(groups), None)
        if is_invalid and not REJECTED_FIELD.search(error.message)
        else None
    )
