//! What a Field cell or receptor emits on a step, as one whole number.

use crate::field::Signal;
use crate::random::draw;

/// An activity of 1. Activities are whole numbers, so that equal ones never differ by rounding and start learning.
pub(super) const FULL: i32 = 1_000_000_000;
/// Set beside the activity while the signal is 1. A receptor's weaker signal equals its activity.
pub(super) const SIGNAL: i32 = 1 << 30;

/// The emission, the period, the steps on, and the probability out of 2^30.
type Receptor = [i32; 4];

pub(super) fn receptor(signal: &Signal) -> Receptor {
    let emission = if whole(signal.level) == FULL { FULL | SIGNAL } else { whole(signal.level) };
    [emission, signal.period as i32, signal.on as i32, (signal.probability * f64::from(1 << 30)).round() as i32]
}

pub(super) fn whole(activity: f64) -> i32 {
    (activity * f64::from(FULL)).round() as i32
}

/// What step `step` hears from the receptor with this number.
pub(super) fn emission(&[emission, period, on, chance]: &Receptor, seed: u64, index: usize, step: i32) -> i32 {
    let is_on = step % period < on && ((draw(draw(seed, step as u64), index as u64) >> 34) as i32) < chance;
    if is_on { emission } else { 0 }
}
