//! The forward pass and the data gradient in one form: each result gathers from a window of a source image.
//!
//! A strided data gradient falls into phases, one for each remainder of a position by the stride, and each phase is a
//! dense problem with its own share of the taps.

use crate::op::conv::{ConvProblem, ConvStrides, Pass, slot};

/// One phase along one axis. Its result `j` is at `first + j * Gather::spacing`.
///
/// For `i` in `0..taps`, it takes the source at `j * Gather::stride + source + i * source_step` times the filter's
/// entry `tap + i * tap_step`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Phase {
    pub first: usize,
    pub results: usize,
    pub taps: usize,
    pub tap: usize,
    pub source: isize,
}

#[derive(Clone, Debug)]
pub(super) struct GatherAxis {
    pub source_size: usize,
    pub stride: usize,
    pub spacing: usize,
    pub tap_step: usize,
    pub source_step: isize,
    pub phases: Vec<Phase>,
}

#[derive(Clone, Debug)]
pub(super) struct Gather {
    pub source_slot: usize,
    pub source: ConvStrides,
    /// The channels of the source in each group, which are summed over.
    pub depth: usize,
    /// The filter, with `outer` stepping through the results' channels and `channel` through the source's.
    pub filter: ConvStrides,
    pub window: [usize; 3],
    pub axes: [GatherAxis; 3],
}

/// More phases than this are too many launches.
const MAX_PHASES: usize = 256;

impl Gather {
    pub fn of(problem: &ConvProblem) -> Result<Self, String> {
        let (w, geometry) = (problem.w, &problem.geometry);
        if problem.pass == Pass::Forward {
            let axes = std::array::from_fn(|axis| forward_axis(problem, axis));
            return Ok(Self {
                source_slot: slot::X,
                source: problem.x,
                depth: problem.channels,
                filter: w,
                window: geometry.window,
                axes,
            });
        }
        let phases: usize = (0..3).map(|axis| geometry.stride[axis].min(geometry.input[axis])).product();
        crate::gpu::engines::require!(phases <= MAX_PHASES, "takes at most {MAX_PHASES} stride phases, not {phases}");
        let filter = ConvStrides { outer: w.channel, channel: w.outer, ..w };
        let axes = std::array::from_fn(|axis| backward_axis(problem, axis));
        Ok(Self {
            source_slot: slot::Y,
            source: problem.y,
            depth: problem.filters,
            filter,
            window: geometry.window,
            axes,
        })
    }

    /// Every combination of the axes' phases.
    pub fn phases(&self) -> impl Iterator<Item = [Phase; 3]> {
        let [d, h, w] = &self.axes;
        d.phases
            .iter()
            .flat_map(|&d| h.phases.iter().map(move |&h| (d, h)))
            .flat_map(|(d, h)| w.phases.iter().map(move |&w| [d, h, w]))
    }
}

impl GatherAxis {
    /// The least and the greatest source position that result 0 of `phase` meets.
    pub fn reach(&self, phase: &Phase) -> (isize, isize) {
        let last = phase.source + phase.taps.saturating_sub(1) as isize * self.source_step;
        (phase.source.min(last), phase.source.max(last))
    }
}

/// How far the filter's entry 0 is from the start of a window, and how far each next entry is from the last.
pub(super) fn tap_positions(problem: &ConvProblem, axis: usize) -> (isize, isize) {
    let geometry = &problem.geometry;
    let (dilation, pad) = (geometry.dilation[axis] as isize, geometry.pad[axis] as isize);
    if problem.flip { (geometry.extent(axis) as isize - 1 - pad, -dilation) } else { (-pad, dilation) }
}

pub(super) fn forward_axis(problem: &ConvProblem, axis: usize) -> GatherAxis {
    let (geometry, (source, source_step)) = (&problem.geometry, tap_positions(problem, axis));
    let phases = vec![Phase { first: 0, results: geometry.output[axis], taps: geometry.window[axis], tap: 0, source }];
    GatherAxis {
        source_size: geometry.input[axis],
        stride: geometry.stride[axis],
        spacing: 1,
        tap_step: 1,
        source_step,
        phases,
    }
}

fn backward_axis(problem: &ConvProblem, axis: usize) -> GatherAxis {
    let (geometry, (start, step)) = (&problem.geometry, tap_positions(problem, axis));
    let (size, window, stride) = (geometry.input[axis], geometry.window[axis], geometry.stride[axis] as isize);
    let common = greatest_common_divisor(stride, step.abs());
    let tap_step = (stride / common) as usize;
    let phase = |first: usize| {
        let distance = |tap: usize| first as isize - start - tap as isize * step;
        let tap = (0..window.min(tap_step)).find(|&tap| distance(tap) % stride == 0);
        let (taps, source) = tap.map_or((0, 0), |tap| ((window - tap).div_ceil(tap_step), distance(tap) / stride));
        Phase { first, results: (size - first).div_ceil(stride as usize), taps, tap: tap.unwrap_or(0), source }
    };
    let (spacing, source_step) = (stride as usize, -step / common);
    let phases = (0..size.min(spacing)).map(phase).collect();
    GatherAxis { source_size: geometry.output[axis], stride: 1, spacing, tap_step, source_step, phases }
}

pub(super) fn greatest_common_divisor(a: isize, b: isize) -> isize {
    if b == 0 { a } else { greatest_common_divisor(b, a % b) }
}
