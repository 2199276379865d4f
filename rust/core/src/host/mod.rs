//! The pinned host allocator.
//!
//! A request tries the [`thread_cache`], then the [`block_table`] under the [`heap`]'s one lock, and
//! then the [`slow_path`], where [`growth`] adds [`segments`] as the [`growth_policy`] says. [`release`] gives
//! memory back. While a pool is in use or recording, [`routing`] comes first.
//!
//! Memory that others have mapped is pinned [`in_place`], and [`exports`] share blocks with other
//! processes. A [`background`] thread unpins the former, and what is above the idle ceiling.

mod allocation;
mod allocator;
mod background;
mod batch;
mod block;
mod block_table;
mod cached_free;
mod exports;
mod growth;
mod growth_policy;
mod heap;
mod idle_checks;
mod idle_period;
mod in_place;
mod joins;
mod last_large;
mod layout;
mod lifetime;
mod owner_state;
mod page_map;
mod plan;
mod pool;
mod recorded_blocks;
mod registered;
mod release;
mod remote_frees;
mod report;
mod routing;
mod segment;
mod segments;
mod settings;
mod slow_path;
mod streams;
mod thread_cache;
mod underused;
mod usage;

pub use self::allocation::Allocation;
pub use self::allocator::HostAllocator;
