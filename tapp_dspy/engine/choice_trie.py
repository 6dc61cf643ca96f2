"""Choices as a token trie, so that the leading tokens they share are computed once."""

import math
from bisect import bisect_left
from dataclasses import dataclass
from functools import lru_cache

from tapp_dspy.engine.tokenizer import TokenIds
from tapp_dspy.errors import TappError


@dataclass(frozen=True)
class ChoiceTrie:
    """A node is a proper prefix of a choice, since the last token is predicted but not computed.

    Attributes:
        nodes: In depth-first order. Node 0 is empty, and stands for the last prompt token.
        subtree_ends: For each node, the index after its last descendant.
        edges: Each distinct (node index, next token id), sorted.
        paths: For each choice, the indices of its edges.
    """

    nodes: list[TokenIds]
    subtree_ends: list[int]
    edges: list[tuple[int, int]]
    paths: list[list[int]]

    def list_branches(self) -> list[range]:
        """Split the nodes after the root into chains of consecutive nodes."""
        ends = sorted({1, *self.subtree_ends})
        return [*map(range, ends, ends[1:])]


@lru_cache(maxsize=256)
def build_choice_trie(choices: tuple[TokenIds, ...]) -> ChoiceTrie:
    if not all(choices):
        raise TappError(f"Choice {choices.index(()) + 1} is encoded as no tokens.")
    nodes = sorted({choice[:length] for choice in choices for length in range(len(choice))})
    subtree_ends = [bisect_left(nodes, (*node, math.inf)) for node in nodes]
    paths = [
        [(bisect_left(nodes, choice[:length]), token) for length, token in enumerate(choice)]
        for choice in choices
    ]
    edges = sorted({edge for path in paths for edge in path})
    edge_indices = [[bisect_left(edges, edge) for edge in path] for path in paths]
    return ChoiceTrie(nodes, subtree_ends, edges, edge_indices)
