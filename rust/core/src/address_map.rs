//! Finds the nearest key at or below an address, in time that does not grow with the keys.

use std::collections::BTreeSet;
use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::arena::GRAIN;

const FANOUT_BITS: u32 = 6;
const DIGIT: usize = (1 << FANOUT_BITS) - 1;
/// A top node then covers 64 MiB, so there are few however many keys there are.
const LEVELS: usize = 3;

/// A map from multiples of [`GRAIN`], indexed by a 64-way trie of bitmaps.
pub struct AddressMap<V> {
    values: FxHashMap<usize, V>,
    /// Bit `k & 63` of `levels[n][k >> 6]` says that level `n - 1` (or `values`) has key `k`.
    levels: [FxHashMap<usize, u64>; LEVELS],
    /// The keys of the last level.
    top: BTreeSet<usize>,
    /// The key that was removed last, which stays in the trie. A loop often gets the same address
    /// again, and then changes no level.
    removed: Option<usize>,
}

impl<V> Default for AddressMap<V> {
    fn default() -> Self {
        Self {
            values: FxHashMap::default(),
            levels: Default::default(),
            top: BTreeSet::new(),
            removed: None,
        }
    }
}

impl<V: Copy> AddressMap<V> {
    pub fn insert(&mut self, address: usize, value: V) {
        let mut key = address / GRAIN;
        self.values.insert(key, value);
        if self.removed.take_if(|removed| *removed == key).is_some() {
            return;
        }
        for level in &mut self.levels {
            let word = level.entry(key >> FANOUT_BITS).or_default();
            let known_above = *word != 0;
            *word |= 1 << (key & DIGIT);
            if known_above {
                return;
            }
            key >>= FANOUT_BITS;
        }
        self.top.insert(key);
    }

    pub fn remove(&mut self, address: usize) {
        let key = address / GRAIN;
        if self.values.remove(&key).is_some()
            && let Some(earlier) = self.removed.replace(key)
        {
            self.unlink(earlier);
        }
    }

    fn unlink(&mut self, mut key: usize) {
        for level in &mut self.levels {
            let Entry::Occupied(mut word) = level.entry(key >> FANOUT_BITS) else {
                return;
            };
            *word.get_mut() &= !(1 << (key & DIGIT));
            if *word.get() != 0 {
                return;
            }
            word.remove();
            key >>= FANOUT_BITS;
        }
        self.top.remove(&key);
    }

    /// The value at the greatest key that is not above `address`.
    pub fn at_or_below(&self, address: usize) -> Option<V> {
        let mut key = address / GRAIN;
        loop {
            if let Some(&value) = self.values.get(&key) {
                return Some(value);
            }
            key = self.key_below(key)?;
        }
    }

    /// The trie's greatest key under `key`.
    fn key_below(&self, mut key: usize) -> Option<usize> {
        for (height, level) in self.levels.iter().enumerate() {
            let word = level.get(&(key >> FANOUT_BITS)).copied().unwrap_or(0);
            let lower = word & ((1 << (key & DIGIT)) - 1);
            if lower != 0 {
                return Some(self.last_under(height, key & !DIGIT | lower.ilog2() as usize));
            }
            key >>= FANOUT_BITS;
        }
        Some(self.last_under(LEVELS, *self.top.range(..key).next_back()?))
    }

    /// The greatest key under a node that has `height` levels below it.
    fn last_under(&self, height: usize, mut key: usize) -> usize {
        for level in self.levels[..height].iter().rev() {
            key = key << FANOUT_BITS | level[&key].ilog2() as usize;
        }
        key
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// Clustered at every scale, so that keys share trie nodes at every level.
    fn address() -> impl Strategy<Value = usize> {
        (any::<usize>(), 0..56u32).prop_map(|(bits, shift)| bits >> shift)
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn agrees_with_an_ordered_set(steps in prop::collection::vec((address(), address(), 0..3), 1..300)) {
            let (mut map, mut model) = (AddressMap::default(), BTreeSet::new());
            for (address, probe, action) in steps {
                if action > 0 {
                    let key = address / GRAIN * GRAIN;
                    map.insert(key, key);
                    model.insert(key);
                } else if let Some(&key) = model.range(address..).next() {
                    map.remove(key);
                    model.remove(&key);
                    if probe % 4 == 0 {
                        map.insert(key, key);
                        model.insert(key);
                    }
                }
                for probe in [probe, address, address.saturating_sub(GRAIN)] {
                    prop_assert_eq!(map.at_or_below(probe), model.range(..=probe).next_back().copied());
                }
            }
            for key in model {
                map.remove(key);
            }
            map.removed.take().into_iter().for_each(|key| map.unlink(key));
            prop_assert!(map.top.is_empty() && map.levels.iter().all(FxHashMap::is_empty));
        }
    }
}
