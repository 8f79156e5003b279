//! The three passes under one interface, with their operands in cuDNN's order.

use std::ffi::c_int;

use kernite::Algorithm::{Fft, FftTiled, Winograd, WinogradNonFused};
use kernite::op::{Conv, ConvBackwardData, ConvBackwardFilter, ConvForward, Operation};
use kernite::{Algorithm, AnyPlan, Launch, Plan, Result, TensorDesc, View, ViewMut};

pub trait Pass: Operation + Sized + 'static {
    /// The two inputs and the output.
    const OPERANDS: [&str; 3];
    /// The algorithm numbers that stand for implicit GEMM engines, in the order in which each takes the best that is
    /// left. Number 0 has a rule of its own.
    const PLAIN: &[c_int];
    /// The other algorithm numbers.
    const TRANSFORMS: [(c_int, Algorithm); 4];
    const ERASED: fn(Plan<Self>) -> AnyPlan;

    fn new(conv: &Conv, operands: &[TensorDesc; 3]) -> Result<Self>;

    fn run(plan: &Plan<Self>, launch: Launch<'_>, a: View<'_>, b: View<'_>, out: ViewMut<'_>) -> Result<()>;

    fn algorithm_count() -> c_int {
        (Self::PLAIN.len() + Self::TRANSFORMS.len()) as c_int
    }
}

impl Pass for ConvForward {
    const OPERANDS: [&str; 3] = ["x", "w", "y"];
    const PLAIN: &[c_int] = &[1, 0, 2, 3];
    const TRANSFORMS: [(c_int, Algorithm); 4] = [(4, Fft), (5, FftTiled), (6, Winograd), (7, WinogradNonFused)];
    const ERASED: fn(Plan<Self>) -> AnyPlan = AnyPlan::from;

    fn new(conv: &Conv, [x, w, y]: &[TensorDesc; 3]) -> Result<Self> {
        conv.forward(x, w)?.with_output(y)
    }

    fn run(plan: &Plan<Self>, launch: Launch<'_>, x: View<'_>, w: View<'_>, y: ViewMut<'_>) -> Result<()> {
        plan.run_with(launch, x, w, y)
    }
}

impl Pass for ConvBackwardData {
    const OPERANDS: [&str; 3] = ["w", "dy", "dx"];
    const PLAIN: &[c_int] = &[1, 0];
    const TRANSFORMS: [(c_int, Algorithm); 4] = [(2, Fft), (3, FftTiled), (4, Winograd), (5, WinogradNonFused)];
    const ERASED: fn(Plan<Self>) -> AnyPlan = AnyPlan::from;

    fn new(conv: &Conv, [w, dy, dx]: &[TensorDesc; 3]) -> Result<Self> {
        conv.backward_data(dy, w, dx)
    }

    fn run(plan: &Plan<Self>, launch: Launch<'_>, w: View<'_>, dy: View<'_>, dx: ViewMut<'_>) -> Result<()> {
        plan.run_with(launch, dy, w, dx)
    }
}

impl Pass for ConvBackwardFilter {
    const OPERANDS: [&str; 3] = ["x", "dy", "dw"];
    const PLAIN: &[c_int] = &[1, 0, 3];
    const TRANSFORMS: [(c_int, Algorithm); 4] = [(2, Fft), (4, Winograd), (5, WinogradNonFused), (6, FftTiled)];
    const ERASED: fn(Plan<Self>) -> AnyPlan = AnyPlan::from;

    fn new(conv: &Conv, [x, dy, dw]: &[TensorDesc; 3]) -> Result<Self> {
        conv.backward_filter(x, dy, dw)
    }

    fn run(plan: &Plan<Self>, launch: Launch<'_>, x: View<'_>, dy: View<'_>, dw: ViewMut<'_>) -> Result<()> {
        plan.run_with(launch, x, dy, dw)
    }
}
