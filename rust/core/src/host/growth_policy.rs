//! Where a block may lie, and which new segments would serve it.

use pinhold_os::{HUGE_PAGE, PageFile, page_size};

use super::block_table::BlockTable;
use super::heap::Heap;
use super::joins;
use super::layout::{Kind, Layout};
use super::page_map::{Offsets, page_at};
use super::plan::{Plan, batch};
use super::segment::{Segment, WIDE};
use super::segments::{LEAST_STITCHED, Placement, Segments};
use crate::arena::{MAX_CAPACITY, PAGE, SMALL};
use crate::stitch::StitchPlan;

/// A registration costs kernel memory until a trim, about 1.5% of its length. So segments together
/// come to no more than this many times what is pinned.
const MAPPED_PER_PINNED: usize = 10;
/// Linux allows a process 65,530 mappings by default, and a stitch takes one for each run of pages. So
/// past this many a stitch is made only when memory is short, and past twice as many not at all.
const MOST_RUNS: usize = 8 << 10;
/// The share of the heap that may be pinned only to keep small blocks out of wide segments.
const NARROW_SHARE: usize = 32;
/// The same under an idle ceiling, whose user has asked for memory to go back.
const NARROW_SHARE_UNDER_A_CEILING: usize = 8;
/// A stitch that keeps a block out of a wide segment has this much room, for the next ones too.
const NARROW_STITCH: usize = 16 << 20;
/// The heap may exceed its live peak by this share of it before scattered free pages are stitched.
const SLACK_SHARE: usize = 16;
/// Such a stitch must save this share of its block.
const SAVING_SHARE: usize = 16;
/// It leaves the rest of the bound on mappings to joins, which last.
const MAPPED_PER_PINNED_FOR_SAVING: usize = 9;
/// What rounding to huge pages leaves over is used once it comes to a page, and to this share of
/// the heap. It adds up where blocks are kept, as when weights are loaded.
const ROUNDING_SHARE: usize = 512;

/// What a growth is for.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Goal {
    /// Reaching the floor.
    Floor,
    /// A narrow segment for a block of this capacity.
    NarrowSegment(usize),
    /// A stitch, in proportion to such a block, of free pages in a wide segment.
    NarrowStitch(usize),
    /// A free range of this capacity.
    Range(usize),
}

/// Where a block should lie, even if that takes a registration. What the floor keeps is not released
/// anyway.
#[inline]
pub(super) fn placement(heap: &Heap, table: &BlockTable, capacity: usize) -> Placement {
    if table.reserved().saturating_sub(heap.floor(table)) <= WIDE {
        Placement::Anywhere
    } else if may_pin_narrow_segment(heap, table, capacity) {
        Placement::Narrow
    } else if capacity > SMALL
        && can_stitch(heap)
        && is_within_bound(table, capacity.max(NARROW_STITCH) + 2 * HUGE_PAGE, 0)
    {
        Placement::InProportion
    } else {
        Placement::Anywhere
    }
}

#[inline]
fn may_pin_narrow_segment(heap: &Heap, table: &BlockTable, capacity: usize) -> bool {
    let has_ceiling = heap.settings.max_idle() < usize::MAX;
    let share = match capacity {
        ..=SMALL => NARROW_SHARE,
        _ if has_ceiling && capacity <= WIDE / 2 && table.segments.fits_in_wide(capacity) => {
            NARROW_SHARE_UNDER_A_CEILING
        }
        _ => return false,
    };
    let segment = capacity.next_multiple_of(HUGE_PAGE);
    table.pinned_for_small_blocks + segment <= table.reserved() / share
        && table.committed() + segment <= heap.settings.limit()
}

/// A stitch may outlast the other pages that were pinned with its own.
#[inline]
fn can_stitch(heap: &Heap) -> bool {
    heap.pages.get().is_some_and(PageFile::can_discard_parts)
}

/// Whether a segment of so many `old` and `new` bytes leaves few enough mapped.
#[inline]
fn is_within_bound(table: &BlockTable, old: usize, new: usize) -> bool {
    least_new_bytes(table, old) <= new
}

/// Whether a layout with so many `new` bytes leaves too much mapped, or too many runs.
pub(super) fn passes_a_bound(table: &BlockTable, layout: &Layout, new: usize) -> bool {
    layout.old_bytes() > 0 && !is_within_bound(table, layout.old_bytes(), new)
        || layout.kind == Kind::Stitch && runs_with(table, layout) > MOST_RUNS
}

fn runs_with(table: &BlockTable, stitch: &Layout) -> usize {
    stitch.before.len()
        + table
            .segments
            .all
            .values()
            .map(Segment::runs)
            .sum::<usize>()
}

#[inline]
fn least_new_bytes(table: &BlockTable, old: usize) -> usize {
    let pinned = table.reserved().saturating_sub(table.registered.bytes);
    let excess = (table.segments.mapped + old).saturating_sub(MAPPED_PER_PINNED * pinned);
    excess.div_ceil(MAPPED_PER_PINNED - 1)
}

pub(super) fn below_floor(heap: &Heap, table: &BlockTable) -> usize {
    let most = heap.settings.limit().min(MAX_CAPACITY) / page_size() * page_size();
    let floor = heap.floor(table).min(most);
    floor.saturating_sub(table.committed() - table.pin_calls.unpinning)
}

/// The ways to reach `goal`, best first. Only with `may_map` do they have old pages.
pub(super) fn layouts(
    heap: &Heap,
    table: &BlockTable,
    goal: Goal,
    may_map: bool,
    is_minimal: bool,
) -> Vec<Layout> {
    let segments = &table.segments;
    let edges = if may_map {
        joins::edges(segments)
    } else {
        Vec::new()
    };
    let (missing, mut most) = (below_floor(heap, table), heap.driver.largest_registration());
    if let Goal::Range(capacity) = goal {
        // A block lies in one segment, and some drivers do take a larger one.
        most = most.max(capacity.next_multiple_of(HUGE_PAGE));
    }
    let joined = |plan| joins::layout(segments, plan);
    let top_up = |missing| {
        let all = joined(Plan::top_up(&edges, missing, most));
        match is_within_bound(table, all.old_bytes(), all.wanted) {
            true => all,
            false => joined(Plan::top_up(&[], missing, most)),
        }
    };
    match goal {
        Goal::Floor => vec![top_up(missing.max(1))],
        Goal::NarrowSegment(capacity) => vec![joined(Plan::alone(capacity.max(HUGE_PAGE), 0))],
        Goal::NarrowStitch(capacity) => {
            let stitch = narrow_stitch(segments, capacity);
            Vec::from_iter(stitch.filter(|it| may_map && runs_with(table, it) <= MOST_RUNS))
        }
        Goal::Range(capacity) if is_minimal => {
            let mut layout = joined(Plan::smallest(&edges, capacity, most));
            layout.wanted = layout.needed.next_multiple_of(page_size());
            vec![layout]
        }
        Goal::Range(capacity) => {
            let mut all = Vec::from_iter((missing >= capacity).then(|| top_up(missing)));
            let alone = || joined(Plan::alone(capacity, table.reserved()));
            let preferred = joined(Plan::preferred(&edges, capacity, table.reserved(), most));
            let preferred = padded(table, preferred, capacity, most).unwrap_or_else(alone);
            let mut tightest = None;
            if may_map && capacity > SMALL && can_stitch(heap) {
                let free = segments.stitchable();
                let fits = |it: &Layout| it.old_bytes() + it.wanted <= most;
                let after_rounding = after_rounding(table, &free, &preferred, capacity);
                tightest = stitch(segments, free, capacity)
                    .filter(|it| fits(it) && runs_with(table, it) <= 2 * MOST_RUNS);
                all.extend(tightest.take_if(|it| is_worth_it(table, it, &preferred, capacity)));
                all.extend(after_rounding.filter(fits));
            }
            all.extend([preferred, joined(Plan::smallest(&edges, capacity, most))]);
            all.extend(tightest);
            all
        }
    }
}

/// With enough new pages to stay within the bound on mappings, unless those would serve the block alone.
fn padded(table: &BlockTable, mut layout: Layout, capacity: usize, most: usize) -> Option<Layout> {
    let least = least_new_bytes(table, layout.old_bytes()).next_multiple_of(HUGE_PAGE);
    if layout.old_bytes() == 0 || least <= layout.wanted {
        return Some(layout);
    }
    layout.wanted = least;
    (least < capacity && layout.old_bytes() + least <= most).then_some(layout)
}

fn of_parts(segments: &Segments, free: Vec<Offsets>, needed: usize) -> Layout {
    let needed = needed.max(usize::from(needed > 0) * LEAST_STITCHED);
    Layout {
        before: Vec::from_iter(free.iter().map(|&it| segments.pages.pages_under(it))),
        free,
        needed,
        wanted: needed.next_multiple_of(HUGE_PAGE),
        ..Layout::default()
    }
}

/// Of the `free` ranges, with as few new pages as will do.
fn stitch(segments: &Segments, free: Vec<Offsets>, capacity: usize) -> Option<Layout> {
    // Its pages were pinned together, and have different homes.
    if let Some(range) = free.iter().find(|range| range.len >= capacity) {
        let part = range.clip(0, range.start + capacity);
        return Some(of_parts(segments, vec![part], 0));
    }
    let plan = StitchPlan::new(free, page_at);
    let parts = match plan.most() >= capacity {
        true => plan.parts(capacity)?,
        false => plan.leading_parts(),
    };
    let found: usize = parts.iter().map(|part| part.len).sum();
    (found > 0).then(|| of_parts(segments, parts, capacity - found))
}

fn is_worth_it(table: &BlockTable, stitch: &Layout, preferred: &Layout, capacity: usize) -> bool {
    let peak = table.peak_taken.max(table.taken() + capacity);
    // Where idle segments serve half of a block, buffers of like sizes come to keep a segment each.
    let is_idle = preferred.old_bytes() == preferred.free.iter().map(|it| it.len).sum();
    !(is_idle && preferred.needed <= capacity / 2)
        && table.committed() + preferred.wanted > peak + peak / SLACK_SHARE
        && stitch.wanted + capacity / SAVING_SHARE <= preferred.needed
        && stitch.old_bytes() <= table.segments.stitch_allowance()
        && runs_with(table, stitch) <= MOST_RUNS
        && table.segments.mapped + stitch.old_bytes()
            <= MAPPED_PER_PINNED_FOR_SAVING * table.reserved()
}

/// New pages behind the longest free end of a page, if the `preferred` layout would use no more.
fn after_rounding(
    table: &BlockTable,
    free: &[Offsets],
    preferred: &Layout,
    capacity: usize,
) -> Option<Layout> {
    let is_an_end =
        |it: &&Offsets| it.len < capacity.min(2 * HUGE_PAGE) && it.end().is_multiple_of(HUGE_PAGE);
    let ends = free.iter().filter(is_an_end);
    let waste: usize = ends.clone().map(|end| end.len).sum();
    let &longest = ends.max_by_key(|end| end.len)?;
    let mut layout = of_parts(&table.segments, vec![longest], capacity - longest.len);
    layout.kind = Kind::AfterRounding;
    let room = batch(capacity, table.reserved()) - longest.len;
    layout.wanted = layout.wanted.max(room.next_multiple_of(HUGE_PAGE));
    let is_due = waste > HUGE_PAGE.max(table.reserved() / ROUNDING_SHARE)
        && preferred.needed > 0
        && preferred.needed + 2 * longest.len >= capacity;
    (is_due && is_within_bound(table, layout.old_bytes(), layout.wanted)).then_some(layout)
}

fn narrow_stitch(segments: &Segments, capacity: usize) -> Option<Layout> {
    let range = segments.range_out_of_proportion(capacity)?;
    let start = range.start.next_multiple_of(PAGE);
    let span = range.clip(start, start + capacity.max(NARROW_STITCH));
    let free = segments.all[span.segment].offsets(span).collect();
    Some(of_parts(segments, free, 0))
}
