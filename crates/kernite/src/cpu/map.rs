//! Element-wise operations, conversions and changes of layout.

use std::ops::Range;

use super::activation::{activate, gradient};
use super::math::{maximum, minimum};
use super::port::{Port, for_vectors, load_integer, store_integer, transpose};
use super::simd::{Isa, Vector, dispatch, vectorized};
use super::{proposal, split};
use crate::DType;
use crate::backend::{Arg, Proposal};
use crate::op::map::{MapFn, MapProblem, slot};
use crate::op::nest::{Axes, Axis, Nest};
use crate::op::{BinaryFn, UnaryFn};

/// The side of the squares that a change of layout is cut into, so that both sides use whole cache lines.
const SQUARE: usize = 64;

pub(super) fn propose(isa: Isa, problem: &MapProblem) -> Proposal {
    let map = Map::new(isa, problem);
    proposal(split::seconds(problem.out.len()), 0, move |call| {
        let args = [slot::OUT, slot::A, slot::B].map(|slot| call.args[slot]);
        // SAFETY: the call matches the problem, and the parts write different elements.
        let part = |items| unsafe { map.run(&args, items) };
        match map.crossed {
            Some(axes) => {
                let area = axes.iter().map(|axis| axis.size.min(SQUARE)).product();
                split::for_items(map.items(), area, &|items, _| part(items));
            }
            None => split::for_elements(map.items(), &part),
        }
    })
}

/// A planned map. Its arrays hold the output and then the two inputs.
pub(super) struct Map {
    function: MapFn,
    dtypes: [DType; 3],
    nest: Nest<3>,
    /// For a change of layout, the innermost loops of the output and of the input, which `nest` then lacks.
    crossed: Option<[Axis<3>; 2]>,
    kernel: unsafe fn(&Self, &[Arg; 3], Range<usize>),
}

impl Map {
    pub fn new(isa: Isa, problem: &MapProblem) -> Self {
        let MapProblem { function, a, b, out } = problem;
        let tensors = [out, a.as_ref().unwrap_or(out), b.as_ref().unwrap_or(out)];
        let (mut nest, dtype) = (Nest::new(tensors, Axes::ALL), problem.compute_type());
        let inner = nest.innermost();
        let crosses = *function == MapFn::Copy && dtype.is_float() && inner.strides[1] > 1;
        let dense = nest.axes.iter().position(|axis| axis.strides[1] == 1).filter(|_| crosses);
        let crossed = dense.map(|dense| [inner, nest.axes.remove(dense)]);
        if crossed.is_some() {
            nest.axes.pop();
        }
        let kernel: unsafe fn(&Self, &[Arg; 3], Range<usize>) = match crossed {
            _ if !dtype.is_float() => Self::integers,
            Some(_) => dispatch!(isa, dtype, V => Self::squares::<V>),
            None => dispatch!(isa, dtype, V => Self::floats::<V>),
        };
        Self { function: *function, dtypes: tensors.map(|tensor| tensor.dtype()), nest, crossed, kernel }
    }

    /// The elements, or the squares of a change of layout.
    pub fn items(&self) -> usize {
        self.nest.len() * self.crossed.iter().flatten().map(|axis| axis.size.div_ceil(SQUARE)).product::<usize>()
    }

    /// # Safety
    /// `args` are valid for the problem, and no other thread has the same items.
    pub unsafe fn run(&self, args: &[Arg; 3], items: Range<usize>) {
        // SAFETY: the caller's promise.
        unsafe { (self.kernel)(self, args, items) }
    }

    unsafe fn floats<V: Vector>(&self, args: &[Arg; 3], elements: Range<usize>) {
        let steps = self.nest.innermost().strides;
        let out = Port::<V>::output(args[0], self.dtypes[0], steps[0]).streaming(self.nest.len(), &args[1..]);
        let [a, b] = [1, 2].map(|input| Port::<V>::input(args[input], self.dtypes[input], steps[input]));
        let factors = args.map(|arg| arg.alpha);
        macro_rules! each {
            ([$($input:ident: $index:literal),*] => $result:expr) => {
                // SAFETY: the offsets come from the operands' own nest.
                vectorized!(V, unsafe {
                    for (start, len) in split::runs(&self.nest, elements) {
                        for_vectors!(V, [out = start[0] $(, $input = start[$index])*], len, |_| {
                            $(let $input = $input.load() * V::of(factors[$index]);)*
                            out.store($result);
                        });
                    }
                })
            };
        }
        match self.function {
            MapFn::Fill(value) => each!([] => V::of(value)),
            MapFn::Copy => each!([a: 1] => a),
            MapFn::Unary(function) => {
                each!([a: 1] => if function == UnaryFn::Sqrt { a.sqrt() } else { V::of(1.0) - a })
            }
            MapFn::Binary(function) => each!([a: 1, b: 2] => binary(function, a, b)),
            MapFn::Activate(activation) => each!([a: 1] => activate(activation, a)),
            MapFn::Gradient { activation, from_output } => {
                each!([a: 1, b: 2] => gradient(activation, from_output, b, a))
            }
        }
        out.finish();
    }

    unsafe fn squares<V: Vector>(&self, args: &[Arg; 3], squares: Range<usize>) {
        let Some([down, across]) = self.crossed else { return };
        let out = Port::<V>::output(args[0], self.dtypes[0], down.strides[0]);
        let input = Port::input(args[1], self.dtypes[1], across.strides[1]);
        let (rows, columns) = (down.size.div_ceil(SQUARE), across.size.div_ceil(SQUARE));
        for square in squares {
            let (row, column) = (square % rows * SQUARE, square / rows % columns * SQUARE);
            let corner = split::stepped(self.nest.offsets(square / rows / columns), down.strides, row);
            let [to, from, _] = split::stepped(corner, across.strides, column);
            let sides = [SQUARE.min(down.size - row), SQUARE.min(across.size - column)];
            // SAFETY: the square lies within both operands.
            unsafe { transpose((&input, from, down.strides[1]), (&out, to, across.strides[0]), sides) };
        }
    }

    unsafe fn integers(&self, args: &[Arg; 3], elements: Range<usize>) {
        let (steps, dtypes) = (self.nest.innermost().strides, self.dtypes);
        let is_plain_copy = self.function == MapFn::Copy && dtypes[0] == dtypes[1] && steps[..2] == [1, 1];
        for (start, len) in split::runs(&self.nest, elements) {
            if is_plain_copy {
                let size = dtypes[0].size();
                let [to, from] = [0, 1].map(|tensor| args[tensor].address.plus(start[tensor] * size).pointer::<u8>());
                // SAFETY: the run lies within both operands.
                unsafe { to.copy_from(from, len * size) };
                continue;
            }
            for at in (0..len).map(|element| split::stepped(start, steps, element)) {
                // SAFETY: the offsets come from the operands' own nest.
                let input = |index: usize| unsafe { load_integer(args[index].address, dtypes[index], at[index]) };
                let result = match self.function {
                    MapFn::Fill(value) => value.round_ties_even() as i64,
                    MapFn::Binary(function) => integer_binary(function, input(1), input(2)),
                    _ => input(1),
                };
                // SAFETY: as above.
                unsafe { store_integer(args[0].address, dtypes[0], at[0], result) };
            }
        }
    }
}

#[inline(always)]
fn binary<V: Vector>(function: BinaryFn, a: V, b: V) -> V {
    match function {
        BinaryFn::Add => a + b,
        BinaryFn::Subtract => a - b,
        BinaryFn::Multiply => a * b,
        BinaryFn::Divide => a / b,
        BinaryFn::Minimum => minimum(a, b),
        BinaryFn::Maximum => maximum(a, b),
        BinaryFn::MinimumNumber => V::select(b.is_nan(), a, a.min(b)),
        BinaryFn::MaximumNumber => V::select(b.is_nan(), a, a.max(b)),
    }
}

fn integer_binary(function: BinaryFn, a: i64, b: i64) -> i64 {
    match function {
        BinaryFn::Add => a.wrapping_add(b),
        BinaryFn::Subtract => a.wrapping_sub(b),
        BinaryFn::Multiply => a.wrapping_mul(b),
        BinaryFn::Divide => unreachable!("division needs a floating-point output"),
        BinaryFn::Minimum | BinaryFn::MinimumNumber => a.min(b),
        BinaryFn::Maximum | BinaryFn::MaximumNumber => a.max(b),
    }
}
