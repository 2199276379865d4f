//! Which pages lie at which addresses.

use crate::arena::Span;

/// Pages that lie end to end, and their address.
struct Run<S> {
    pages: Span<S>,
    at: usize,
}

impl<S> Run<S> {
    fn end(&self) -> usize {
        self.at + self.pages.len
    }
}

/// In the order of their addresses, which may have gaps. No page is there twice.
pub(crate) struct Runs<S>(Vec<Run<S>>);

impl<S: Copy + Eq> FromIterator<(Span<S>, usize)> for Runs<S> {
    fn from_iter<T: IntoIterator<Item = (Span<S>, usize)>>(mapped: T) -> Self {
        let mut runs: Vec<Run<S>> = Vec::new();
        for (pages, at) in mapped {
            match runs.last_mut() {
                Some(run) if run.pages.precedes(pages) && run.end() == at => {
                    run.pages.len += pages.len;
                }
                _ => runs.push(Run { pages, at }),
            }
        }
        Self(runs)
    }
}

impl<S: Copy> Runs<S> {
    pub fn len(&self) -> usize {
        self.0.len()
    }

    /// The first address at which `len` bytes lie wholly in the `free` ranges, which are in order.
    pub fn find(&self, free: &[Span<S>], len: usize) -> Option<usize> {
        let last_start = self.0.last()?.end().checked_sub(len)?;
        let mut found = 0..0;
        for &Run { pages, at } in &self.0 {
            if last_start < if at == found.end { found.start } else { at } {
                break;
            }
            let first = free.partition_point(|range| range.end() <= pages.start);
            for range in free[first..].iter().take_while(|r| r.start < pages.end()) {
                let part = pages.clip(range.start, range.end());
                let start = at + (part.start - pages.start);
                if start != found.end {
                    found.start = start;
                }
                found.end = start + part.len;
                if found.len() >= len {
                    return Some(found.start);
                }
            }
        }
        None
    }

    /// What is mapped of `len` bytes at `address`.
    pub fn parts(&self, address: usize, len: usize) -> impl Iterator<Item = Span<S>> + use<'_, S> {
        let first = self.0.partition_point(|run| run.end() <= address);
        let end = address.saturating_add(len);
        let under = self.0[first..].iter().take_while(move |run| run.at < end);
        under.map(move |&Run { pages, at }| {
            let [from, to] = [address, end].map(|it| it.clamp(at, at + pages.len) - at);
            pages.clip(pages.start + from, pages.start + to)
        })
    }
}
