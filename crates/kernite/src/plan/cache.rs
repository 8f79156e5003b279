//! The bounded cache of plans.

use std::any::{Any, TypeId};
use std::fmt;
use std::hash::{BuildHasher, Hash};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::{Plan, PlanOptions};
use crate::op::Operation;
use crate::{Device, Result};

/// A working set up to this size always hits, and the cache never holds more than twice as many.
const GENERATION: usize = 1024;

/// A `(key, value)` by the key's hash. Two keys with one hash take turns.
type Generation = FxHashMap<u64, Box<dyn Any + Send>>;

/// Plans that are made once and then looked up. It keeps the 1,024 that were used last, and at most 2,048.
///
/// Threads may share one. It is not locked while a plan is made.
///
/// ```
/// use kernite::{DType, Device, PlanCache, Tensor, TensorDesc, op::Activation};
///
/// static PLANS: PlanCache = PlanCache::new();
///
/// fn relu(x: &mut Tensor) -> kernite::Result<()> {
///     PLANS.plan(x.device(), &Activation::relu().forward(x.desc())?)?.run_in_place(x.view_mut())
/// }
///
/// let mut x = Tensor::from_slice(&Device::open("auto")?, &TensorDesc::new(DType::F32, &[2])?, &[-1.0f32, 2.0])?;
/// relu(&mut x)?;
/// assert_eq!(x.to_vec::<f32>()?, [0.0, 2.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Default)]
pub struct PlanCache(Mutex<Generations>);

#[derive(Default)]
struct Generations {
    recent: Generation,
    older: Generation,
}

impl PlanCache {
    /// An empty cache.
    pub const fn new() -> Self {
        const EMPTY: Generation = Generation::with_hasher(FxBuildHasher);
        Self(Mutex::new(Generations { recent: EMPTY, older: EMPTY }))
    }

    /// [`Device::plan`], unless an equal operation was planned for this device before.
    pub fn plan<O: Operation + 'static>(&self, device: &Device, operation: &O) -> Result<Plan<O>> {
        self.plan_with(device, operation, &PlanOptions::new())
    }

    /// [`Device::plan_with`], unless an equal operation was planned for this device with these options before.
    pub fn plan_with<O: Operation + 'static>(
        &self,
        device: &Device,
        operation: &O,
        options: &PlanOptions,
    ) -> Result<Plan<O>> {
        // The plan keeps its device alive, so no other can take this address while the entry lasts.
        let key = (Arc::as_ptr(device.backend()).addr(), operation.spec().clone(), options.clone());
        self.get_or_make(&key, || device.plan_with(operation, options))
    }

    /// The value of type `V` that was made for `key`, or else what `make` gives. An error is not kept.
    ///
    /// A key of your own saves building the operation on each call. It must hold all that decides the value, the
    /// device included if the cache serves several.
    pub fn get_or_make<K, V, E>(&self, key: &K, make: impl FnOnce() -> Result<V, E>) -> Result<V, E>
    where
        K: Hash + Eq + Clone + Send + 'static,
        V: Clone + Send + 'static,
    {
        let hash = FxBuildHasher.hash_one((TypeId::of::<(K, V)>(), key));
        let value_of = |entry: &(dyn Any + Send)| {
            entry.downcast_ref::<(K, V)>().filter(|(known, _)| known == key).map(|(_, value)| value.clone())
        };
        let mut generations = self.lock();
        if let Some(value) = generations.recent.get(&hash).and_then(|entry| value_of(&**entry)) {
            return Ok(value);
        }
        let older = generations.older.remove(&hash);
        drop(generations);
        let value = older.and_then(|entry| value_of(&*entry)).map_or_else(make, Ok)?;

        let mut generations = self.lock();
        let Generations { recent, older } = &mut *generations;
        let evicted = (recent.len() >= GENERATION).then(|| std::mem::replace(older, std::mem::take(recent)));
        let replaced = recent.insert(hash, Box::new((key.clone(), value.clone())));
        // A custom body's destructor may use the cache.
        drop((generations, evicted, replaced));
        Ok(value)
    }

    fn lock(&self) -> MutexGuard<'_, Generations> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl fmt::Debug for PlanCache {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let generations = self.lock();
        write!(f, "PlanCache({} entries)", generations.recent.len() + generations.older.len())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_is_in_use_outlives_a_flood() {
        let cache = PlanCache::new();
        let known = |key: usize| cache.get_or_make::<_, usize, _>(&key, || Err(())).ok();
        for key in 0..10 * GENERATION {
            assert_eq!(cache.get_or_make(&key, || Ok::<_, ()>(key + 1)), Ok(key + 1));
            assert_eq!(known(0), Some(1));
            let generations = cache.lock();
            assert!(generations.recent.len() + generations.older.len() <= 2 * GENERATION);
        }
        assert_eq!(known(1), None);
        assert!((9 * GENERATION + 1..10 * GENERATION).all(|key| known(key) == Some(key + 1)));
        assert_eq!(cache.get_or_make::<_, u8, _>(&0usize, || Err(())), Err(()), "the value's type is part of the key");
    }
}
