//! Of a kernel's many tilings, only the few that the cost model likes best are offered.

use super::Bid;
use crate::gpu::recipe::Recipe;

/// Enough for tuning to mend the model's errors.
const LENGTH: usize = 3;

/// The bids of the quickest `candidates`, each an estimate and a tiling that `build` turns into a name and a recipe.
pub(super) fn quickest<T>(
    kernel: &str,
    candidates: Result<Vec<(f64, T)>, String>,
    build: impl Fn(f64, T) -> (String, Recipe),
) -> Vec<Bid> {
    match candidates {
        Ok(candidates) => quickest_or_refused(kernel, candidates, |seconds, tiling| {
            let (name, recipe) = build(seconds, tiling);
            (name, Ok(recipe))
        }),
        Err(reason) => declined(kernel, reason),
    }
}

/// As [`quickest`], where building a recipe can fail.
pub(super) fn quickest_or_refused<T>(
    kernel: &str,
    mut candidates: Vec<(f64, T)>,
    build: impl Fn(f64, T) -> (String, Result<Recipe, String>),
) -> Vec<Bid> {
    if candidates.is_empty() {
        return declined(kernel, "has no tile that fits".into());
    }
    candidates.sort_by(|a, b| a.0.total_cmp(&b.0));
    let built = candidates.into_iter().take(LENGTH).map(|(seconds, tiling)| build(seconds, tiling));
    built.map(|(tiling, recipe)| Bid::new(format!("{kernel}-{tiling}"), recipe)).collect()
}

pub(super) fn declined(kernel: &str, reason: String) -> Vec<Bid> {
    vec![Bid::new(kernel, Err(reason))]
}

/// The quickest of the bids for a rewritten problem, each with the rewriting put around it by `wrap`.
pub(super) fn wrapped(prefix: &str, inner: Vec<Bid>, wrap: impl Fn(Recipe) -> Recipe) -> Vec<Bid> {
    let willing =
        inner.into_iter().filter_map(|bid| bid.outcome.ok().map(|recipe| (recipe.seconds(), (bid.engine, recipe))));
    quickest(prefix, Ok(willing.collect()), |_, (engine, recipe)| (engine, wrap(recipe)))
}
