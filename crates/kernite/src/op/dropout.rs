//! Seeded dropout.

use super::Problem;
use super::spec::{Parameters, Role, Spec, is_float, operation};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// Operand slots.
pub(crate) mod slot {
    pub const X: usize = 0;
    pub const STATE: usize = 1;
    pub const Y: usize = 2;
    pub const MASK: usize = 3;
}

operation! {
    /// Zeroes each element with some probability, and divides the others by the chance of being kept.
    ///
    /// `state` is two i64, a seed and a count of draws. Each run adds 1 to the count, and the same state gives the same
    /// mask on every device and in every layout. `mask` receives 1 where an element is kept, so the gradient is a
    /// [`Binary`](super::Binary) product of `dy` and the mask, [`scaled`](crate::View::scaled) by
    /// [`Dropout::kept_scale`].
    Dropout
}

impl Dropout {
    /// Drops each element of `x` with `probability`, from 0 to 1.
    pub fn new(x: &TensorDesc, probability: f64) -> Result<Self> {
        ensure!((0.0..=1.0).contains(&probability), "probability is {probability}; expected 0 to 1");
        is_float("x", x)?;
        let y = x.resized(x.sizes())?;
        let spec = Spec::new("dropout", Chance(probability))
            .input(slot::X, "x", x)
            .operand(slot::STATE, "state", &TensorDesc::new(DType::I64, &[2])?, Role::PlainOutput)
            .operand(slot::MASK, "mask", &y.with_dtype(DType::U8), Role::PlainOutput);
        Ok(Self(spec.output(slot::Y, "y", &y)))
    }

    /// The shape and layout of the u8 mask.
    pub fn mask(&self) -> &TensorDesc {
        self.0.desc(slot::MASK)
    }

    /// Gives the mask other strides.
    pub fn with_mask(self, mask: &TensorDesc) -> Result<Self> {
        self.0.with_layout(slot::MASK, mask).map(Self)
    }

    /// The factor on kept elements when the chance of a drop is `probability`.
    pub fn kept_scale(probability: f64) -> f64 {
        if probability < 1.0 { 1.0 / (1.0 - probability) } else { 0.0 }
    }
}

#[derive(Debug)]
struct Chance(f64);

/// An element is kept if `draw(draw_key(seed, count), its row-major index) >= threshold`. `y` may be exactly `x`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DropoutProblem {
    /// At most 2^32.
    pub threshold: u64,
    pub kept_scale: f64,
    pub x: TensorDesc,
    pub y: TensorDesc,
    pub mask: TensorDesc,
}

const GOLDEN_STEP: u64 = 0x9e37_79b9_7f4a_7c15;

/// The finaliser of SplitMix64.
fn mix(bits: u64) -> u64 {
    let bits = (bits ^ (bits >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ (bits >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ (bits >> 31)
}

/// Stored runs resume with these numbers, so they never change.
pub(crate) fn draw_key(seed: u64, count: u64) -> u64 {
    mix(mix(seed.wrapping_add(GOLDEN_STEP)).wrapping_add(count.wrapping_mul(GOLDEN_STEP)))
}

/// 32 uniform bits for one element.
pub(crate) fn draw(key: u64, index: u64) -> u64 {
    mix(key.wrapping_add(index.wrapping_mul(GOLDEN_STEP))) >> 32
}

impl Parameters for Chance {
    fn problem(&self, spec: &Spec) -> Problem {
        let [x, y, mask] = [slot::X, slot::Y, slot::MASK].map(|slot| *spec.desc(slot));
        let threshold = (self.0 * 2f64.powi(32)).round() as u64;
        Problem::Dropout(DropoutProblem { threshold, kept_scale: Dropout::kept_scale(self.0), x, y, mask })
    }

    fn value_of_nothing(&self, _slot: usize) -> Option<f64> {
        None
    }
}
