//! The grid of an affine map, and the gradient of its matrices, both worked out in f64.

use super::simd::Stored;
use super::transfer::Blend;
use super::{proposal, split};
use crate::backend::{Call, Proposal};
use crate::op::grid_sample::{AffineGridProblem, slot};
use crate::{DType, bf16, f16};

pub(super) fn propose(problem: &AffineGridProblem) -> Proposal {
    let problem = *problem;
    let run = match problem.grid.dtype() {
        DType::F32 => either::<f32>,
        DType::F64 => either::<f64>,
        DType::F16 => either::<f16>,
        DType::BF16 => either::<bf16>,
        DType::U8 | DType::I32 | DType::I64 => unreachable!("a grid holds floats"),
    };
    // SAFETY: the call matches the problem, whose type the function is for.
    proposal(split::seconds(problem.grid.len()), 0, move |call| unsafe { run(&problem, call) })
}

impl AffineGridProblem {
    /// The coordinate of a row, for `side` 0, or of a column.
    fn coordinate(&self, side: usize, index: usize) -> f64 {
        (index as f64 - self.middles[side]) * self.spacings[side]
    }

    /// Where a row of one of the grid's coordinates starts.
    fn in_grid(&self, image: usize, coordinate: usize, row: usize) -> usize {
        [image, coordinate, row].iter().zip(self.grid.strides()).map(|(index, stride)| index * stride).sum()
    }

    fn in_theta(&self, image: usize, coordinate: usize, term: usize) -> usize {
        [image, coordinate, term].iter().zip(self.theta.strides()).map(|(index, stride)| index * stride).sum()
    }
}

/// # Safety
/// `call` is valid for the problem, whose type is `S`.
unsafe fn either<S: Stored>(problem: &AffineGridProblem, call: &Call) {
    // SAFETY: their contract is the same.
    unsafe { if problem.is_backward { backward::<S>(problem, call) } else { forward::<S>(problem, call) } }
}

/// # Safety
/// As for [`either`].
unsafe fn forward<S: Stored>(problem: &AffineGridProblem, call: &Call) {
    let (sizes, step, blend) = (problem.grid.sizes(), problem.grid.strides()[3], Blend::of(call.args[slot::GRID]));
    split::for_items(sizes[0] * sizes[2], 2 * sizes[3], &|rows, _| {
        let [theta, grid] = [slot::X, slot::GRID].map(|slot| call.args[slot].address.pointer::<S>());
        for (image, row, coordinate) in rows.flat_map(|row| [0, 1].map(|it| (row / sizes[2], row % sizes[2], it))) {
            // SAFETY: the indices are within the sizes, and each row is one task's.
            unsafe {
                let [across, down, shift] =
                    [0, 1, 2].map(|it| (*theta.add(problem.in_theta(image, coordinate, it))).to_f64());
                let (line, shift) =
                    (grid.add(problem.in_grid(image, coordinate, row)), shift + down * problem.coordinate(0, row));
                for column in 0..sizes[3] {
                    let value = shift + across * problem.coordinate(1, column);
                    blend.store(line.add(column * step), Stored::from_f64(value));
                }
            }
        }
    });
}

/// # Safety
/// As for [`either`].
unsafe fn backward<S: Stored>(problem: &AffineGridProblem, call: &Call) {
    let (sizes, step, blend) = (problem.grid.sizes(), problem.grid.strides()[3], Blend::of(call.args[slot::X]));
    split::for_items(sizes[0] * 2, sizes[2] * sizes[3], &|planes, _| {
        let [dtheta, dgrid] = [slot::X, slot::GRID].map(|slot| call.args[slot].address.pointer::<S>());
        for (image, coordinate) in planes.map(|plane| (plane / 2, plane % 2)) {
            let mut sums = [0.0; 3];
            // SAFETY: the indices are within the sizes, and each row of a matrix is one task's.
            unsafe {
                for row in 0..sizes[2] {
                    let (line, mut total) = (dgrid.add(problem.in_grid(image, coordinate, row)), 0.0);
                    for column in 0..sizes[3] {
                        let gradient = (*line.add(column * step)).to_f64();
                        (sums[0], total) = (sums[0] + gradient * problem.coordinate(1, column), total + gradient);
                    }
                    (sums[1], sums[2]) = (sums[1] + total * problem.coordinate(0, row), sums[2] + total);
                }
                for (term, sum) in sums.into_iter().enumerate() {
                    blend.store(dtheta.add(problem.in_theta(image, coordinate, term)), Stored::from_f64(sum));
                }
            }
        }
    });
}
