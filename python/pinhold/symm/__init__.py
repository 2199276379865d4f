"""Symmetric memory: the ranks of one node map each other's buffers, and read them directly."""

from pinhold._native import SymmetricBuffer as Buffer
from pinhold.symm._dispatch import Route
from pinhold.symm._team import Handle, Team
from pinhold.symm._world import World, init, init_per_node, num_active_allocations

__all__ = [
    "Buffer",
    "Handle",
    "Route",
    "Team",
    "World",
    "init",
    "init_per_node",
    "num_active_allocations",
]
