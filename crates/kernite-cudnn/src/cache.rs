//! A bounded cache of the results of pure functions, looked up by the value of their argument.

use std::any::{Any, TypeId};
use std::hash::{BuildHasher, Hash};

use rustc_hash::{FxBuildHasher, FxHashMap};

/// A working set up to this size always hits, and the cache never holds more than twice as many.
const GENERATION: usize = 1024;

type Generation = FxHashMap<u64, Box<dyn Any + Send>>;

#[derive(Default)]
pub struct Cache {
    recent: Generation,
    older: Generation,
}

struct Entry<K, V> {
    function: TypeId,
    key: K,
    value: V,
}

pub trait Key: Hash + Eq + Clone + Send + 'static {}

impl<K: Hash + Eq + Clone + Send + 'static> Key for K {}

impl Cache {
    /// What `function` gave for `key`, if that is still known.
    pub fn get<K: Key, V: Clone + 'static>(&mut self, function: TypeId, key: &K) -> Option<V> {
        let hash = FxBuildHasher.hash_one((function, key));
        if !self.recent.contains_key(&hash) {
            let entry = self.older.remove(&hash)?;
            self.keep(hash, entry);
        }
        let entry = self.recent[&hash].downcast_ref::<Entry<K, V>>()?;
        (entry.function == function && entry.key == *key).then(|| entry.value.clone())
    }

    pub fn insert<K: Key, V: Send + 'static>(&mut self, function: TypeId, key: K, value: V) {
        self.keep(FxBuildHasher.hash_one((function, &key)), Box::new(Entry { function, key, value }));
    }

    fn keep(&mut self, hash: u64, entry: Box<dyn Any + Send>) {
        if self.recent.len() >= GENERATION {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        self.recent.insert(hash, entry);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_outlives_a_flood() {
        let (mut cache, function) = (Cache::default(), TypeId::of::<u8>());
        for key in 0..10 * GENERATION {
            cache.insert(function, key, key + 1);
            assert_eq!(cache.get(function, &0usize), Some(1usize));
            assert!(cache.recent.len() + cache.older.len() <= 2 * GENERATION);
        }
        assert_eq!(cache.get::<_, usize>(function, &1usize), None);
        assert_eq!(cache.get::<_, usize>(TypeId::of::<u16>(), &0usize), None);
    }
}
