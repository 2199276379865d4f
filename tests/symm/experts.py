"""A numpy reference for dispatch, and seeded cases that every rank can make for every other."""

from typing import NamedTuple

import numpy as np
import torch


class Case(NamedTuple):
    splits: np.ndarray  # By sender, receiver and expert.
    tokens: list
    align: int

    def needed(self, rank):
        return sum(-(-int(n) // self.align) * self.align for n in self.splits[:, rank].sum(0))

    def expected(self, rank, capacity):
        """The rows that `rank` gets, and where each expert's start."""
        size, _, experts = self.splits.shape
        runs = [
            np.split(x, s.ravel().cumsum()) for x, s in zip(self.tokens, self.splits, strict=True)
        ]
        out = np.zeros((capacity, *self.tokens[0].shape[1:]), self.tokens[0].dtype)
        offsets = [0]
        for expert in range(experts):
            rows = np.concatenate([runs[sender][rank * experts + expert] for sender in range(size)])
            out[offsets[-1] :][: len(rows)] = rows
            offsets.append(offsets[-1] + len(rows) + -len(rows) % self.align)
        return out, offsets


def random_case(seed, size):
    rng = np.random.default_rng(seed)
    experts, align = rng.choice([1, 2, 5]), rng.choice([1, 1, 3, 16])
    shape, dtype = [((16,), "f4"), ((3,), "u1"), ((), "i8"), ((2, 600), "f2")][seed % 4]
    splits = rng.integers(0, 9, (size, size, experts))
    splits *= rng.random(splits.shape) < rng.choice([0, 0.3, 1, 1])
    splits[rng.integers(size)] *= rng.integers(2)
    tokens = [rng.integers(1, 200, (s.sum(), *shape)).astype(dtype) for s in splits]
    return Case(splits, tokens, int(align))


def placed(world, array):
    """As a tensor where the world's memory is."""
    return torch.as_tensor(np.array(array), device="cuda" if world.backend == "cuda" else "cpu")


def check_round_trip(world, team, seed, *, tensors):
    case, me = random_case(seed, team.size), team.rank
    place = (lambda a: placed(world, a)) if tensors or world.backend == "cuda" else np.asarray
    capacity = case.needed(me) + seed % 3 * me
    x, splits = (
        place(case.tokens[me]),
        place(case.splits[me].ravel().astype(["i8", "i4"][seed % 2])),
    )
    out, route = team.dispatch(x, splits, capacity=capacity, align=case.align)
    rows, offsets = case.expected(me, capacity)
    assert (type(out), type(route.counts), out.dtype) == (type(x), type(x), x.dtype)
    assert (out.tolist(), route.offsets.tolist()) == (rows.tolist(), offsets)
    assert route.counts.tolist() == case.splits[:, me].T.tolist()
    assert team.combine(out + 1, route).tolist() == (x + 1).tolist()
    # A rank with no rows has yet to wait for its stream, and may be about to exit.
    route.check()
