//! Finds the nearest key at or below an address, in time that does not grow with the map.

use std::collections::hash_map::Entry;

use rustc_hash::FxHashMap;

use crate::arena::GRAIN;

const FANOUT_BITS: u32 = 6;
const DIGIT: usize = (1 << FANOUT_BITS) - 1;
const LEVELS: usize = (usize::BITS - GRAIN.ilog2()).div_ceil(FANOUT_BITS) as usize;

/// A map from multiples of [`GRAIN`], indexed by a 64-way trie of bitmaps.
pub(crate) struct AddressMap<V> {
    values: FxHashMap<usize, V>,
    /// Bit `k & 63` of `levels[n][k >> 6]` says that level `n - 1` (or `values`) has key `k`.
    levels: [FxHashMap<usize, u64>; LEVELS],
}

impl<V> Default for AddressMap<V> {
    fn default() -> Self {
        Self {
            values: FxHashMap::default(),
            levels: Default::default(),
        }
    }
}

impl<V: Copy> AddressMap<V> {
    pub fn insert(&mut self, address: usize, value: V) {
        let mut key = address / GRAIN;
        self.values.insert(key, value);
        for level in &mut self.levels {
            let word = level.entry(key >> FANOUT_BITS).or_default();
            let known_above = *word != 0;
            *word |= 1 << (key & DIGIT);
            if known_above {
                break;
            }
            key >>= FANOUT_BITS;
        }
    }

    pub fn remove(&mut self, address: usize) {
        let mut key = address / GRAIN;
        self.values.remove(&key);
        for level in &mut self.levels {
            let Entry::Occupied(mut word) = level.entry(key >> FANOUT_BITS) else {
                break;
            };
            *word.get_mut() &= !(1 << (key & DIGIT));
            if *word.get() != 0 {
                break;
            }
            word.remove();
            key >>= FANOUT_BITS;
        }
    }

    /// The value at the greatest key that is not above `address`.
    pub fn at_or_below(&self, address: usize) -> Option<V> {
        let mut key = address / GRAIN;
        if let Some(&value) = self.values.get(&key) {
            return Some(value);
        }
        for (height, level) in self.levels.iter().enumerate() {
            let word = level.get(&(key >> FANOUT_BITS)).copied().unwrap_or(0);
            let lower = word & ((1 << (key & DIGIT)) - 1);
            if lower != 0 {
                key = key & !DIGIT | lower.ilog2() as usize;
                for level in self.levels[..height].iter().rev() {
                    key = key << FANOUT_BITS | level[&key].ilog2() as usize;
                }
                return Some(self.values[&key]);
            }
            key >>= FANOUT_BITS;
        }
        None
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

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
                }
                for probe in [probe, address, address.saturating_sub(GRAIN)] {
                    prop_assert_eq!(map.at_or_below(probe), model.range(..=probe).next_back().copied());
                }
            }
            for key in model {
                map.remove(key);
            }
            prop_assert!(map.levels.iter().all(FxHashMap::is_empty));
        }
    }
}
