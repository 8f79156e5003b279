//! Each result by itself, one element at a time: the engine for callers who allow no workspace.

use std::array::from_fn;

use super::correlation::{Correlation, Operand};
use super::sums::Sums;
use super::{Costs, Stage};
use crate::backend::Call;
use crate::cpu::blocks::{Block, Channels, Cut, unravel};
use crate::cpu::cost;
use crate::cpu::simd::{Isa, Stored, Vector, dispatch};
use crate::cpu::threads::parallel_for;
use crate::op::conv::Pass;

/// The products in one task, roughly.
const TASK_PRODUCTS: usize = 1 << 14;

// Terms of the estimate, in the units of `cost` unless they are counts or factors.
/// Finding and storing one result.
const RESULT: f64 = 2.0 * cost::CALL;
/// One product of its sum.
const TERM: f64 = 8.0;

/// `correlation` is the forward pass, whichever `pass` is to run.
pub(super) fn plan(correlation: &Correlation, pass: Pass) -> Box<dyn Stage> {
    let Correlation { groups, channels, filters, slides, .. } = *correlation;
    let (result, [a, b, c, d], across, terms) = match pass {
        Pass::Forward => (correlation.target, correlation.sizes(), filters, channels * correlation.taps()),
        Pass::BackwardData => {
            (correlation.source, slides.map(|slide| slide.source), channels, filters * correlation.taps())
        }
        Pass::BackwardFilter => {
            let [_, depth, height, width] = correlation.window();
            (correlation.filter, [filters, depth, height, width], channels, correlation.pixels())
        }
    };
    let sizes = [groups, across, a, b, c, d];
    let results = Cut { len: sizes.iter().product(), size: TASK_PRODUCTS.div_ceil(terms) };
    let compute = dispatch!(Isa::Portable, correlation.dtype, V, S => Plain::compute::<V, S>);
    let result = Correlation { target: result, ..*correlation };
    Box::new(Plain { correlation: *correlation, pass, result, sizes, results, terms, compute })
}

struct Plain {
    correlation: Correlation,
    pass: Pass,
    /// With the operand that this pass writes as its target.
    result: Correlation,
    /// The result's groups, channels and other axes.
    sizes: [usize; 6],
    results: Cut,
    terms: usize,
    compute: unsafe fn(&Self, &Call, usize),
}

impl Stage for Plain {
    fn costs(&self) -> Costs {
        let total = self.results.len as f64 * (RESULT + TERM * self.terms as f64);
        Costs { run: cost::elapsed(self.results.count(), total), ..Costs::default() }
    }

    unsafe fn run(&self, call: &Call) {
        parallel_for(self.results.count(), |task, _| {
            // SAFETY: `plan` chose the types, and the tasks cut up the results.
            self.results.get(task).for_each(|index| unsafe { (self.compute)(self, call, index) });
        });
    }
}

impl Plain {
    /// # Safety
    /// The operands are valid in `call` and hold `S`. `index` is below `results.len`, and no other thread uses that
    /// result.
    unsafe fn compute<V: Vector, S: Stored>(&self, call: &Call, index: usize) {
        let dtype = self.correlation.dtype;
        let [group, channel, position @ ..] = unravel(index, self.sizes);
        let value = |operand: &Operand, channel: usize, position: [usize; 4]| {
            // SAFETY: `sum` asks only for elements of the two inputs, and skips the padding.
            unsafe { *operand.address(call, dtype, operand.index(group, channel, position)).pointer::<S>() }.to_f64()
        };
        let sum = V::Real::from_f64(self.sum(channel, position, value));
        let (block, sums) = (
            Block { start: position, size: [1; 4] },
            Sums { start: &raw const sum, pixels: [0; 4], channel: 0, group: 0 },
        );
        let channels = Channels { groups: group..group + 1, channels: channel..channel + 1 };
        // SAFETY: the block is the one result that `index` names, and `sum` is its one sum.
        unsafe { self.result.finish::<V>(call, &block, &channels, &sums, self.result.blend(call)) }
    }

    fn sum(&self, own: usize, at: [usize; 4], value: impl Fn(&Operand, usize, [usize; 4]) -> f64) -> f64 {
        let correlation = &self.correlation;
        let Correlation { source, filter, target, slides, channels, filters, .. } = correlation;
        let reached = |pixel: [usize; 4], tap: [usize; 4]| {
            let position: [_; 4] = from_fn(|axis| slides[axis].position(pixel[axis], tap[axis]) as usize);
            (0..4).all(|axis| position[axis] < slides[axis].source).then_some(position)
        };
        let reaching = |tap: [usize; 4]| {
            let distance = |axis: usize| (at[axis] as isize - slides[axis].position(0, tap[axis])).max(0) as usize;
            let pixel = from_fn(|axis| (distance(axis) / slides[axis].step).min(slides[axis].target - 1));
            (reached(pixel, tap) == Some(at)).then_some(pixel)
        };
        let weight = |k: usize, c: usize, tap: [usize; 4]| {
            let [_, depth, height, width] = correlation.entry(tap);
            value(filter, c, [k, depth, height, width])
        };
        let taps = (0..correlation.taps()).map(|tap| unravel(tap, correlation.window()));
        let terms: &mut dyn Iterator<Item = f64> = match self.pass {
            Pass::Forward => &mut taps.filter_map(|tap| {
                reached(at, tap)
                    .map(|pixel| (0..*channels).map(|c| value(source, c, pixel) * weight(own, c, tap)).sum())
            }),
            Pass::BackwardData => &mut taps.filter_map(|tap| {
                reaching(tap).map(|pixel| (0..*filters).map(|k| value(target, k, pixel) * weight(k, own, tap)).sum())
            }),
            Pass::BackwardFilter => &mut (0..correlation.pixels()).filter_map(|pixel| {
                let pixel = unravel(pixel, correlation.sizes());
                let position = reached(pixel, correlation.entry([0, at[1], at[2], at[3]]))?;
                Some(value(source, own, position) * value(target, at[0], pixel))
            }),
        };
        terms.fold(0.0, |sum, term| sum + term)
    }
}
