"""The Triton kernels of dispatch and combine. `symm._transport.Plan` describes their tables.

Each reaches a member's staging area as its distance from this one's, in units of 256 bytes. A team
that has failed runs them on arbitrary headers, so they stay in bounds whatever they read.
"""

import triton
import triton.language as tl

from pinhold.symm._transport import BAD_SPLITS

_BAD_SPLITS = tl.constexpr(BAD_SPLITS)
# Sums of numbers up to this cannot overflow.
_MOST_ROWS = tl.constexpr(2**40)


@triton.jit(do_not_specialize=["rows", "capacity"], do_not_specialize_on_alignment=["splits"])
def write_header(
    area: tl.tensor,
    splits: tl.tensor,
    rows: int,
    capacity: int,
    count: tl.constexpr,
    padded_count: tl.constexpr,
) -> None:
    header, index = area.to(tl.pointer_type(tl.int64)), tl.arange(0, padded_count)
    tl.store(header, rows)
    tl.store(header + 1, capacity)
    tl.store(header + 2 + index, tl.load(splits + index, index < count), index < count)


@triton.jit
def _write_runs(
    runs: tl.tensor,
    end: tl.tensor,
    stop: tl.tensor,
    shift: tl.tensor,
    member: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(runs, end, mask)
    tl.store(runs + 1, stop, mask)
    tl.store(runs + 2, shift, mask)
    tl.store(runs + 3, member, mask)


@triton.jit(do_not_specialize=["keeps_faults", "me", "align", "largest_capacity"])
def fill_plan(
    area: tl.tensor,
    distances: tl.tensor,
    send_table: tl.tensor,
    recv_table: tl.tensor,
    counts: tl.tensor,
    offsets: tl.tensor,
    faults: tl.tensor,
    keeps_faults: int,
    me: int,
    align: int,
    largest_capacity: int,
    size: tl.constexpr,
    experts: tl.constexpr,
    padded_size: tl.constexpr,
    padded_experts: tl.constexpr,
) -> None:
    # Tiles have a row for each member, and a column for each of its experts.
    zeros = tl.zeros((padded_size, padded_experts), tl.int64)
    members = tl.arange(0, padded_size)
    member, expert = members[:, None] + zeros, tl.arange(0, padded_experts)[None, :] + zeros
    exists, run = (member < size) & (expert < experts), member * experts + expert
    totals, earlier, own, received = zeros, zeros, zeros, zeros
    capacities = tl.zeros((padded_size,), tl.int64)
    first_bad = tl.full((), size, tl.int32)
    for sender in range(size):
        header = (area + tl.load(distances + sender) * 256).to(tl.pointer_type(tl.int64))
        rows, splits = tl.load(header), tl.load(header + 2 + run, exists, 0)
        is_bad = (tl.min(splits) < 0) | (tl.max(splits) > _MOST_ROWS) | (tl.sum(splits) != rows)
        first_bad = tl.where(is_bad, tl.minimum(first_bad, sender), first_bad)
        capacity = tl.minimum(tl.load(header + 1), largest_capacity)
        capacities = tl.where(members == sender, capacity, capacities)
        totals += splits
        earlier += tl.where(sender < me, splits, 0)
        own += tl.where(sender == me, splits, 0)
        for_me = tl.sum(tl.where(member == me, splits, 0), 0)
        received += tl.where(member == sender, for_me[None, :], 0)

    padded = (totals + align - 1) // align * align
    needs = tl.sum(padded, 1)
    first_over = tl.min(tl.where(needs > capacities, members, size))
    at_fault = tl.where(first_bad < size, first_bad, first_over)
    is_sound = at_fault == size
    need = tl.where(first_bad < size, _BAD_SPLITS, tl.sum(tl.where(members == at_fault, needs, 0)))
    its_capacity = tl.sum(tl.where(members == at_fault, capacities, 0))
    slot = tl.arange(0, 8)
    fault = tl.where(slot % 3 == 0, at_fault + 1, tl.where(slot % 3 == 1, need, its_capacity))
    written = tl.where(is_sound & (keeps_faults != 0), 3, 6)
    tl.store(faults + slot, tl.where(is_sound, 0, fault), slot < written)

    real = is_sound.to(tl.int64)
    ends = tl.cumsum(padded, 1) * real
    starts = ends - padded * real
    to_members = tl.sum(own, 1)
    sent_ends = (tl.cumsum(own, 1) + (tl.cumsum(to_members, 0) - to_members)[:, None]) * real
    shifts = starts + earlier - (sent_ends - own)
    _write_runs(send_table + 4 * run, sent_ends, sent_ends, shifts, member, exists)
    is_mine = exists & (member == me)
    _write_runs(recv_table + 4 * expert, ends, starts + totals * real, zeros, member, is_mine)
    tl.store(counts + expert * size + member, received * real, exists)
    tl.store(offsets, 0)
    tl.store(offsets + 1 + expert, ends, is_mine)


@triton.jit(do_not_specialize=["count", "runs"])
def copy_rows(
    rows: tl.tensor,
    area: tl.tensor,
    distances: tl.tensor,
    table: tl.tensor,
    count: int,
    runs: int,
    start: int,
    search_steps: tl.constexpr,
    width: tl.constexpr,
    height: tl.constexpr,
    columns: tl.constexpr,
    is_push: tl.constexpr,
) -> None:
    across: tl.constexpr = (width + columns - 1) // columns
    tile = tl.program_id(0).to(tl.int64)
    row = tile // across * height + tl.arange(0, height)
    column = tile % across * columns + tl.arange(0, columns)

    run = tl.zeros((height,), tl.int32)
    for step in tl.static_range(search_steps):
        later = run + (1 << (search_steps - 1 - step))
        run = tl.where(
            tl.load(table + 4 * (later - 1), later < runs, _MOST_ROWS) <= row, later, run
        )
    entry = table + 4 * run
    distance = tl.load(distances + tl.load(entry + 3)) * 256
    staged = (
        area + (distance + start + (row + tl.load(entry + 2)) * width)[:, None] + column[None, :]
    )
    local = rows + (row * width)[:, None] + column[None, :]

    exists = (row < count)[:, None] & (column < width)[None, :]
    is_real = exists & (row < tl.load(entry + 1))[:, None]
    if is_push:
        tl.store(staged, tl.load(local, is_real), is_real)
    else:
        tl.store(local, tl.load(staged, is_real, 0), exists)
