"""Rule 2 as a set-packing problem: find demonstrations whose choices are pairwise disjoint."""

from collections.abc import Iterable, Sequence

from tapp_dspy.errors import TappError
from tapp_dspy.prefix.demo import Demo
from tapp_dspy.prefix.rules import get_shared_choices
from tapp_dspy.utils.text import normalize_labels

SOLVER_TIMEOUT_SECONDS = 10


def select_disjoint(candidates: Iterable[Demo], count: int) -> list[Demo]:
    """Return `count` of `candidates` that share no choice, or as many as exist."""
    # The greedy pass almost always succeeds, and consumes `candidates` lazily.
    seen: list[Demo] = []
    selected: list[Demo] = []
    for demo in candidates:
        seen.append(demo)
        if not any(get_shared_choices(demo, other) for other in selected):
            selected.append(demo)
        if len(selected) == count:
            return selected
    return selected if len(selected) == len(seen) else _solve_set_packing(seen, count)


def select_same_choices(candidates: Iterable[Demo], count: int) -> list[Demo]:
    """Return `count` of `candidates` that have the same choices, or as many as exist."""
    groups: dict[frozenset[str], list[Demo]] = {}
    for demo in candidates:
        group = groups.setdefault(normalize_labels(demo.choices), [])
        group.append(demo)
        if len(group) == count:
            return group
    return max(groups.values(), key=len, default=[])


def _solve_set_packing(demos: Sequence[Demo], count: int) -> list[Demo]:
    """Solve an integer program with one variable per demo and one constraint per choice."""
    from scipy.optimize import LinearConstraint, milp
    from scipy.sparse import coo_array

    rows: dict[str, int] = {}
    cells = [
        (rows.setdefault(choice, len(rows)), column)
        for column, demo in enumerate(demos)
        for choice in sorted(normalize_labels(demo.choices))
    ]
    uses = coo_array(([1] * len(cells), tuple(zip(*cells, strict=True))), (len(rows), len(demos)))
    result = milp(
        [-1] * len(demos),
        integrality=1,
        bounds=(0, 1),
        constraints=[LinearConstraint(uses, ub=1), LinearConstraint([[1] * len(demos)], ub=count)],
        options={"time_limit": SOLVER_TIMEOUT_SECONDS},
    )
    if not result.success:
        raise TappError(
            f"The search for {count} tasks that share no choice timed out after "
            f"{SOLVER_TIMEOUT_SECONDS} seconds: lower k."
        )
    return [demo for demo, selected in zip(demos, result.x, strict=True) if round(selected)]
