//! Convolution through Fourier transforms of tiles, or of whole images, with lanes across channels.
//!
//! A tile's rows are transformed first. A real row of `2m` pixels is folded into `m` complex numbers and evaluated at
//! the roots of `u^m = i`, which gives `m` frequencies with no redundant ones and a product that wraps round with a
//! change of sign. What is left for each frequency is a convolution down the columns. One task transforms those,
//! multiplies and transforms back, so the spectra of whole tiles and of the filter never leave a core's cache.

mod columns;
mod filter;
mod rows;
mod tiling;
mod transform;

use columns::Columns;
use filter::Filter;
use rows::Rows;
use tiling::Tiling;

use super::Setting;
use super::correlation::Correlation;
use super::stages::{Costs, Stage, Stages};
use crate::Algorithm;
use crate::backend::{Address, Call, Offer};
use crate::cpu::blocks::{Block, Scratch};
use crate::cpu::simd::{Vector, dispatch};
use crate::op::conv::{ConvProblem, Pass};

const MAX_TAPS: usize = 32;

pub(super) fn offers(setting: &Setting, problem: &ConvProblem) -> [Offer; 2] {
    [Algorithm::Fft, Algorithm::FftTiled].map(|algorithm| {
        let outcome = stages(setting, problem, algorithm == Algorithm::Fft).map(|stages| stages.proposal(setting));
        Offer { engine: algorithm.to_string(), algorithm: Some(algorithm), outcome }
    })
}

fn stages(setting: &Setting, problem: &ConvProblem, whole: bool) -> Result<Stages, String> {
    let (geometry, forward) = (problem.geometry, Correlation::forward(problem));
    if [geometry.input[0], geometry.output[0], geometry.window[0]] != [1; 3] || geometry.pad[0] > 0 {
        return Err("takes one or two spatial axes".into());
    } else if geometry.stride[1..] != [1; 2] {
        return Err("needs stride 1".into());
    } else if forward.slides.iter().any(|slide| slide.dilation > 1) {
        return Err("takes no dilation".into());
    } else if geometry.window.iter().any(|&taps| taps > MAX_TAPS) {
        return Err(format!("takes filters up to {MAX_TAPS}x{MAX_TAPS}"));
    }
    let is_gradient = problem.pass == Pass::BackwardFilter;
    let plan = |correlation: &Correlation| {
        let tiling = Tiling::choose(setting, correlation, is_gradient, whole)?;
        Some(dispatch!(setting.isa, problem.dtype, V => Box::new(Fourier::<V>::new(tiling)) as Box<dyn Stage>))
    };
    Stages::each(setting, &forward, problem.pass, plan)
        .ok_or_else(|| format!("takes images up to {0}x{0}", tiling::MAX_LEN))
}

/// The tiles that are in the workspace together, from one group.
///
/// # Safety
/// A function that takes one needs its call to be as for [`Stage::run`] with the same tiling, and `scratch` to follow
/// the shared memory in the workspace. One step runs on it at a time.
#[derive(Clone, Copy)]
struct Chunk<'a> {
    call: &'a Call,
    group: usize,
    /// Its axes are images, nothing, and tiles down and across.
    tiles: Block,
    /// The memory of each worker, and where the first one's starts.
    scratch: (Scratch, Address),
}

impl Chunk<'_> {
    fn scratch(&self, worker: usize) -> Address {
        self.scratch.0.of(worker, self.scratch.1)
    }
}

struct Fourier<V: Vector> {
    tiling: Tiling,
    rows: Rows<V>,
    columns: Columns<V>,
    filter: Filter<V>,
}

impl<V: Vector> Fourier<V> {
    fn new(tiling: Tiling) -> Self {
        Self { rows: Rows::new(&tiling), columns: Columns::new(&tiling), filter: Filter::new(&tiling), tiling }
    }
}

impl<V: Vector> Stage for Fourier<V> {
    fn costs(&self) -> Costs {
        self.tiling.costs
    }

    unsafe fn pack(&self, call: &Call) {
        if !self.tiling.is_gradient {
            // SAFETY: the filter was made for this tiling, which asked for its packed bytes.
            unsafe { self.filter.pack(&self.tiling, call) }
        }
    }

    unsafe fn run(&self, call: &Call) {
        let Self { tiling, rows, columns, filter } = self;
        let scratch = (tiling.own, call.workspace.plus(tiling.shared.bytes));
        for group in 0..tiling.correlation.groups {
            for index in 0..tiling.chunks.count() {
                let chunk = Chunk { call, group, tiles: tiling.chunks.get(index), scratch };
                // SAFETY: the chunk is laid out by the tiling, and the steps run in turn, each after those that fill
                // what it reads. A group's first chunk starts the gradient's rows.
                unsafe {
                    rows.forward(tiling, &chunk, &tiling.source);
                    if !tiling.is_gradient {
                        columns.correlate(tiling, &chunk, filter);
                        rows.inverse(tiling, &chunk);
                        continue;
                    }
                    rows.forward(tiling, &chunk, &tiling.target);
                    columns.add_to_gradient(tiling, &chunk, filter, index == 0);
                    if index + 1 == tiling.chunks.count() {
                        filter.finish_gradient(tiling, &chunk);
                    }
                }
            }
        }
    }
}
