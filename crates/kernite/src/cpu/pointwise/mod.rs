//! Running a pointwise program over a rectangle of elements, a block at a time, alone or as an epilogue.
//!
//! A block's values stay in the first-level cache, so each pass is a short vector loop and memory is crossed once.

mod integers;
mod reals;
mod schedule;

use std::mem::MaybeUninit;

use reals::Job;
pub(super) use schedule::Schedule;
use schedule::{Curve, Number, Operand, Pass, Work};

use super::simd::{MAX_LANES, Real, Stored, Vector, prefetch};
use super::transfer::{Blend, Strided, Vectors, narrow_rows, widen_rows};
use crate::backend::{Address, Arg, Call};
use crate::op::Activation;
use crate::op::nest::Axis;
use crate::op::pointwise::{MAX_INPUTS, MAX_STEPS};
use crate::slots::Slots;
use crate::{DType, Element};

/// The tensors of a [`Rectangle`]: the result of the operation that an epilogue follows, the output, and the inputs.
pub(super) const RESULT: usize = 0;
pub(super) const OUT: usize = 1;
pub(super) const INPUTS: usize = 2;
pub(super) const TENSORS: usize = INPUTS + MAX_INPUTS;

/// What all registers together take: half of a usual first-level cache.
const REGISTER_BYTES: usize = 16 << 10;

/// The most elements of a block whose operands come from memory, so that its loads, work and stores overlap.
const STREAMED_BLOCK: usize = 512;

const LINE_BYTES: usize = 64;

/// Each tensor's offset at one corner, and its strides along the two sides.
#[derive(Clone, Copy)]
pub(super) struct Rectangle<const N: usize> {
    pub start: [usize; N],
    pub rows: Axis<N>,
    pub columns: Axis<N>,
}

/// A schedule with the operands of one run.
pub(super) struct Evaluator<'a> {
    pub schedule: &'a Schedule,
    pub args: &'a Slots<Arg>,
    /// The type that the output is written in, and its start.
    pub out: (DType, Address),
    /// What makes the program's result of the operation's own and the old output.
    pub blend_before: Blend,
    pub blend_after: Blend,
    /// Whether the output passes the cache. The caller then ends with [`order_streams`](super::simd::order_streams).
    pub streams: bool,
}

impl<'a> Evaluator<'a> {
    /// As the epilogue of a product, whose output has this type and slot and is blended first.
    pub fn after(schedule: &'a Schedule, call: &'a Call, (dtype, slot): (DType, usize), blend: Blend) -> Self {
        let out = (dtype, call.args[slot].address);
        Self { schedule, args: &call.args, out, blend_before: blend, blend_after: Blend::NONE, streams: false }
    }
}

#[repr(align(64))]
struct Registers(MaybeUninit<[u8; REGISTER_BYTES]>);

impl Evaluator<'_> {
    /// # Safety
    /// The output is valid for writing its elements of `rectangle`, and `result`, if the program uses it, and each input
    /// for reading theirs. The rows of `result` are contiguous. Each of those is exactly the output or does not overlap
    /// it, and `V` holds the program's reals.
    #[inline(never)]
    pub unsafe fn run<V: Vector>(&self, result: *const V::Real, rectangle: &Rectangle<TENSORS>) {
        let Rectangle { start, rows, columns } = rectangle;
        let strided = |tensor: usize, dtype: DType, base: Address| Strided {
            dtype,
            start: base.plus(start[tensor] * dtype.size()),
            pitch: rows.strides[tensor],
            step: columns.strides[tensor],
        };
        let mut tensors = [(strided(RESULT, V::Real::DTYPE, Address::of(result)), self.blend_before.alpha); TENSORS];
        tensors[OUT].0 = strided(OUT, self.out.0, self.out.1);
        for (tensor, (slot, dtype)) in (INPUTS..).zip(self.schedule.inputs()) {
            tensors[tensor] = (strided(tensor, dtype, self.args[slot].address), self.args[slot].alpha);
        }

        let element_bytes = if self.schedule.has_integers { size_of::<i64>() } else { size_of::<V::Real>() };
        // One register is spare.
        let most = REGISTER_BYTES / (self.schedule.registers + 1) / (element_bytes * MAX_LANES) * MAX_LANES;
        let most = if self.streams { most.min(STREAMED_BLOCK) } else { most };
        let (mut registers, ones) = (Registers(MaybeUninit::uninit()), [V::Real::ONE; MAX_LANES]);
        let mut block = Block::<V> {
            evaluator: self,
            tensors: &tensors,
            registers: Address::of(registers.0.as_mut_ptr()),
            register_bytes: most * element_bytes,
            ones: ones.as_ptr(),
            values: [MaybeUninit::uninit(); MAX_STEPS],
            corner: [0; 2],
            rows: 0,
            len: 0,
        };
        // What is left of each row after its whole vectors makes blocks of its own, so that no pass needs a mask.
        let whole = columns.size / V::LANES * V::LANES;
        for part in [0..whole, whole..columns.size].into_iter().filter(|part| !part.is_empty()) {
            let width = most.min(part.len().next_multiple_of(V::LANES));
            let height = if rows.size * width <= most { rows.size } else { most / width };
            for row in (0..rows.size).step_by(height) {
                for column in part.clone().step_by(width) {
                    block.corner = [row, column];
                    (block.rows, block.len) = (height.min(rows.size - row), width.min(part.end - column));
                    // SAFETY: the block is part of the rectangle, and fits a register.
                    unsafe { block.run() };
                }
            }
        }
    }

    fn activation(&self, Curve { kind, step, propagates_nan }: Curve) -> Activation {
        Activation { kind, coefficient: self.constant(step), propagate_nan: propagates_nan }
    }

    fn constant(&self, step: u8) -> f64 {
        f64::from_bits(self.schedule.constants[usize::from(step)])
    }
}

/// `rows` of `len` elements, which are whole vectors or less than one.
///
/// Its unsafe methods need it to lie in a rectangle that [`Evaluator::run`] may be given, and to fit a register.
struct Block<'a, V: Vector> {
    evaluator: &'a Evaluator<'a>,
    /// Each with its factor.
    tensors: &'a [(Strided, f64); TENSORS],
    registers: Address,
    register_bytes: usize,
    ones: *const V::Real,
    /// Where the reals of each register are, which may be in a tensor, and the factor that they still lack.
    values: [MaybeUninit<(Vectors<V::Real>, f64)>; MAX_STEPS],
    corner: [usize; 2],
    rows: usize,
    len: usize,
}

impl<V: Vector> Block<'_, V> {
    /// # Safety
    /// See [`Block`].
    #[inline(always)]
    unsafe fn run(&mut self) {
        let &Evaluator { schedule, blend_after, streams, .. } = self.evaluator;
        let (passes, out) = (schedule.passes(), self.tensor(OUT));
        let is_last_plain = schedule.last.factor == Number::One && !schedule.last.is_negated;
        let direct = out.direct::<V>().filter(|_| self.len >= V::LANES && is_last_plain && blend_after == Blend::NONE);
        // SAFETY: a schedule writes each register before it reads it, with the kind of value that it reads.
        unsafe {
            for (place, pass) in passes.iter().enumerate() {
                if streams {
                    self.prefetch(place, passes.len());
                }
                if self.pass(pass, direct.filter(|_| place + 1 == passes.len())) {
                    return;
                }
            }
            if schedule.stores_integers {
                return integers::store(self.integers(schedule.last), self.width(), out, self.len);
            }
            let (from, factor) = self.reals(schedule.last);
            let blend = Blend { alpha: blend_after.alpha * factor, ..blend_after };
            narrow_rows::<V>(from, out, [self.rows, self.len], blend, streams);
        }
    }

    /// Says whether it has written `out`, which it does in place of its register if it can.
    ///
    /// # Safety
    /// See [`Block`]. The earlier passes have run, and `out` is the output's part of the block.
    #[inline(always)]
    unsafe fn pass(&mut self, pass: &Pass, out: Option<Vectors<V::Real>>) -> bool {
        let (evaluator, &Pass { work, operands: [a, b, c], out: register }) = (self.evaluator, pass);
        let (own, width) = (self.register(register.into()), self.width());
        let (vectors, sizes) = (Vectors::new::<V>(own.pointer(), width), [self.rows, width]);
        let held = |dtype, start| Strided { dtype, start, pitch: width, step: 1 };
        let mut value = (vectors, 1.0);
        // SAFETY: every register holds a block, and that of a pass is none of its operands'.
        unsafe {
            let job = || self.job([a, b, c].map(|operand| self.reals(operand)), out.unwrap_or(vectors), out.is_some());
            let written = || std::slice::from_raw_parts_mut(own.pointer::<i64>(), self.rows * width);
            let narrow = |to| {
                let (from, alpha) = self.reals(a);
                narrow_rows::<V>(from, to, sizes, Blend { alpha, beta: 0.0 }, false);
            };
            match work {
                Work::FetchResult => value = self.result(vectors),
                Work::Fetch(input) => value = self.fetch(INPUTS + usize::from(input), vectors),
                Work::Sum(curve) => reals::sum::<V>(&job(), curve.map(|curve| evaluator.activation(curve))),
                Work::Gradient { curve, from_output } => {
                    reals::gradient::<V>(&job(), evaluator.activation(curve), from_output);
                }
                Work::Unary(function) => reals::unary::<V>(&job(), function),
                Work::Binary(function) => reals::binary::<V>(&job(), function),
                Work::Select => reals::select::<V>(&job()),
                Work::Narrow(dtype) => {
                    narrow(held(dtype, self.spare()));
                    widen_rows::<V>(held(dtype, self.spare()), (vectors.start, width), sizes, true);
                }
                Work::ToReal => {
                    let from = held(DType::I64, Address::of(self.integers(a).as_ptr()));
                    widen_rows::<V>(from, (vectors.start, width), sizes, true);
                }
                Work::ToInteger => narrow(held(DType::I64, own)),
                Work::FetchInteger(input) => {
                    integers::fetch(self.tensor(INPUTS + usize::from(input)), self.len, written(), width);
                }
                Work::Integer(step) => written().fill(evaluator.schedule.constants[usize::from(step)] as i64),
                Work::IntegerBinary(function) => {
                    integers::binary(function, self.integers(a), self.integers(b), written())
                }
                Work::IntegerSelect => {
                    integers::select(self.integers(a), self.integers(b), self.integers(c), written())
                }
            }
        }
        self.values[usize::from(register)].write(value);
        out.is_some()
            && matches!(work, Work::Sum(_) | Work::Gradient { .. } | Work::Unary(_) | Work::Binary(_) | Work::Select)
    }

    /// A tensor as whole vectors, with its factor. It goes to `room` unless it can be used where it lies.
    ///
    /// # Safety
    /// See [`Block`]. `room` is a free register.
    #[inline(always)]
    unsafe fn fetch(&self, tensor: usize, room: Vectors<V::Real>) -> (Vectors<V::Real>, f64) {
        let (from, factor) = (self.tensor(tensor), self.tensors[tensor].1);
        if let Some(direct) = from.direct::<V>().filter(|_| self.len >= V::LANES) {
            return (direct, factor);
        }
        // What repeats along a side is copied once.
        let (len, stride) = if from.step == 0 { (V::LANES, 0) } else { (self.len, V::LANES) };
        let (rows, pitch) = if from.pitch == 0 { (1, 0) } else { (self.rows, len.next_multiple_of(V::LANES)) };
        // SAFETY: these are elements of the block, since with step 0 all of a row is its first.
        unsafe { widen_rows::<V>(from, (room.start, pitch), [rows, len], true) };
        (Vectors { start: room.start, pitch, stride }, factor)
    }

    /// # Safety
    /// As for [`fetch`](Self::fetch).
    #[inline(always)]
    unsafe fn result(&self, room: Vectors<V::Real>) -> (Vectors<V::Real>, f64) {
        let beta = self.evaluator.blend_before.beta;
        // SAFETY: the old output goes to the spare register. `room` is either unused or laid out as the sums in it are.
        unsafe {
            if beta == 0.0 {
                return self.fetch(RESULT, room);
            }
            let (spare, sizes) = (Vectors { start: self.spare().pointer(), ..room }, [self.rows, self.len]);
            widen_rows::<V>(self.tensor(RESULT), (room.start, room.pitch), sizes, true);
            widen_rows::<V>(self.tensor(OUT), (spare.start, room.pitch), sizes, true);
            let terms = [(room, self.tensors[RESULT].1), (spare, beta), (self.uniform(), -0.0)];
            reals::sum::<V>(&self.job(terms, room, false), None);
        }
        (room, 1.0)
    }

    #[inline(always)]
    fn job(&self, operands: [(Vectors<V::Real>, f64); 3], out: Vectors<V::Real>, is_output: bool) -> Job<V::Real> {
        Job {
            operands: operands.map(|(vectors, factor)| (vectors, Stored::from_f64(factor))),
            out,
            rows: self.rows,
            vectors: self.len.div_ceil(V::LANES),
            streams: is_output && self.evaluator.streams && out.are_aligned::<V>(),
        }
    }

    /// # Safety
    /// An earlier pass has set the operand's register, if it has one.
    #[inline(always)]
    unsafe fn reals(&self, Operand { register, factor, is_negated }: Operand) -> (Vectors<V::Real>, f64) {
        let factor = match factor {
            Number::Zero => 0.0,
            Number::One => 1.0,
            Number::Constant(step) => self.evaluator.constant(step),
            Number::Scalar(slot) => self.evaluator.args[slot.into()].alpha,
        };
        // SAFETY: every pass sets its entry.
        let value = register.map(|register| unsafe { self.values[usize::from(register)].assume_init() });
        let (vectors, lacking) = value.unwrap_or((self.uniform(), 1.0));
        (vectors, if is_negated { -factor } else { factor } * lacking)
    }

    /// # Safety
    /// An earlier pass has filled the operand's register with integers.
    #[inline(always)]
    unsafe fn integers(&self, operand: Operand) -> &[i64] {
        let register = self.register(operand.register.expect("every integer has a pass").into());
        // SAFETY: that pass wrote whole rows.
        unsafe { std::slice::from_raw_parts(register.pointer(), self.rows * self.width()) }
    }

    /// Asks for a share of what follows this block in each input, so that memory is busy during every pass.
    #[inline(always)]
    fn prefetch(&self, share: usize, shares: usize) {
        for tensor in (INPUTS..).take(self.evaluator.schedule.inputs().count()) {
            let Strided { dtype, start, pitch, step } = self.tensor(tensor);
            if step == 1 && (self.rows == 1 || pitch == self.len) {
                let lines = (self.rows * self.len * dtype.size()).div_ceil(LINE_BYTES);
                for line in lines + lines * share / shares..lines + lines * (share + 1) / shares {
                    prefetch(start.plus(line * LINE_BYTES).pointer::<u8>());
                }
            }
        }
    }

    #[inline(always)]
    fn tensor(&self, tensor: usize) -> Strided {
        self.tensors[tensor].0.from(self.corner)
    }

    #[inline(always)]
    fn register(&self, register: usize) -> Address {
        self.registers.plus(register * self.register_bytes)
    }

    #[inline(always)]
    fn spare(&self) -> Address {
        self.register(self.evaluator.schedule.registers)
    }

    /// 1 everywhere.
    #[inline(always)]
    fn uniform(&self) -> Vectors<V::Real> {
        Vectors { start: self.ones.cast_mut(), pitch: 0, stride: 0 }
    }

    /// The elements between the rows of a register.
    #[inline(always)]
    fn width(&self) -> usize {
        self.len.next_multiple_of(V::LANES)
    }
}
