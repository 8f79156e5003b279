//! Running a schedule over rectangles, a block at a time.

use std::mem::MaybeUninit;

use super::reals::{self, Extent, Job, Kernel};
use super::schedule::{Number, Operand, Pass, Work};
use super::{Evaluator, INPUTS, OUT, RESULT, TENSORS, integers};
use crate::backend::Address;
use crate::cpu::simd::{MAX_LANES, Real, Stored, Vector, order_streams, prefetch};
use crate::cpu::transfer::{Blend, Sides, Strided, Vectors, narrow_rows, widen_rows};
use crate::op::Activation;
use crate::op::pointwise::MAX_STEPS;
use crate::{DType, Element};

/// What all registers together take, which a usual first-level cache holds.
const REGISTER_BYTES: usize = 24 << 10;

/// The most elements of a block whose operands come from memory, so that its loads, work and stores overlap.
const STREAMED_BLOCK: usize = 512;

const LINE_BYTES: usize = 64;

#[repr(align(64))]
struct Registers(MaybeUninit<[u8; REGISTER_BYTES]>);

/// A pass with all that is the same for every block worked out.
struct Prepared<T> {
    pass: Pass,
    job: Job<T>,
    /// Only passes from reals to reals have one.
    kernel: Option<Kernel<T>>,
}

/// An [`Evaluator`] that is ready for rectangles of given strides.
///
/// A block is some rows of a rectangle, or a part of one, and fits a register. The unsafe methods other than
/// [`run`](Self::run) need `tensors` and `extent` to describe a block of a rectangle that `run` was given.
pub(in crate::cpu) struct Blocks<'a, V: Vector> {
    evaluator: &'a Evaluator<'a>,
    passes: &'a [Prepared<V::Real>],
    /// Each tensor's first element.
    bases: [Address; TENSORS],
    /// Each tensor from the corner of the block.
    tensors: &'a mut [Strided],
    /// Where the reals of each register are, which may be in a tensor. Jobs point here.
    places: *mut Vectors<V::Real>,
    /// The place of what is stored, and its factor.
    last: (*const Vectors<V::Real>, f64),
    registers: Address,
    register_bytes: usize,
    /// The most elements of a block.
    most: usize,
    /// Those of a row of the block, which unlike the extent's may be fewer than a vector has.
    len: usize,
    extent: Extent,
    /// Where several passes work on operands from memory, the elements to ask for before each. Otherwise 0.
    share: usize,
}

impl Evaluator<'_> {
    /// Calls `body` with this ready for rectangles whose tensors have these strides. `V` holds the program's reals.
    #[inline(never)]
    pub fn with<V: Vector>(&self, sides: &Sides<TENSORS>, body: &mut dyn FnMut(&mut Blocks<'_, V>)) {
        let schedule = self.schedule;
        let (mut bases, mut dtypes) = ([self.out.1; TENSORS], [V::Real::DTYPE; TENSORS]);
        let (mut scales, mut count) = ([1.0; TENSORS], INPUTS);
        dtypes[OUT] = self.out.0;
        for (slot, dtype) in schedule.inputs() {
            (bases[count], dtypes[count], scales[count]) = (self.args[slot].address, dtype, self.args[slot].alpha);
            count += 1;
        }
        let mut tensors: [_; TENSORS] = std::array::from_fn(|tensor| Strided {
            dtype: dtypes[tensor],
            start: bases[tensor],
            pitch: sides.rows[tensor],
            step: sides.columns[tensor],
        });

        let mut ones = [V::Real::ONE; MAX_LANES];
        let uniform = Vectors { start: ones.as_mut_ptr(), pitch: 0, stride: 0 };
        let mut places = MaybeUninit::<[Vectors<V::Real>; MAX_STEPS]>::uninit();
        let places = places.as_mut_ptr().cast::<Vectors<V::Real>>();
        // A fetch leaves its tensor's factor to the passes that read it.
        let mut lacking = [1.0; MAX_STEPS];
        let operand = |operand: &Operand, lacking: &[f64]| match operand.register.map(usize::from) {
            Some(register) => (places.wrapping_add(register).cast_const(), self.factor(operand) * lacking[register]),
            None => (&raw const uniform, self.factor(operand)),
        };
        let (mut passes, mut kernels) = ([const { MaybeUninit::uninit() }; MAX_STEPS], 0);
        for (prepared, &pass) in passes.iter_mut().zip(schedule.passes()) {
            let operands = pass.operands.each_ref().map(|each| operand(each, &lacking));
            let job = Job {
                operands: operands.map(|(place, factor)| (place, Stored::from_f64(factor))),
                out: places.wrapping_add(pass.out.into()),
                activation: self.activation(pass.work),
                work: pass.work,
            };
            lacking[usize::from(pass.out)] = match pass.work {
                Work::FetchResult if self.blend_before.beta == 0.0 => self.blend_before.alpha,
                Work::Fetch(input) => scales[INPUTS + usize::from(input)],
                _ => 1.0,
            };
            kernels += usize::from(
                prepared.write(Prepared { pass, job, kernel: reals::kernel::<V>(pass.work) }).kernel.is_some(),
            );
        }

        let element_bytes = if schedule.has_integers { size_of::<i64>() } else { size_of::<V::Real>() };
        // One register is spare.
        let most = REGISTER_BYTES / ((schedule.registers + 1) * element_bytes) / MAX_LANES * MAX_LANES;
        let prefetches = self.streams && kernels > 1;
        let most = if prefetches { most.min(STREAMED_BLOCK) } else { most };
        let mut registers = Registers(MaybeUninit::uninit());
        let mut blocks = Blocks {
            evaluator: self,
            // SAFETY: the loop above wrote these.
            passes: unsafe { passes[..schedule.passes().len()].assume_init_ref() },
            bases,
            tensors: &mut tensors[..count],
            places,
            last: operand(&schedule.last, &lacking),
            registers: Address::of(registers.0.as_mut_ptr()),
            register_bytes: most * element_bytes,
            most,
            len: 0,
            extent: Extent { rows: 0, len: 0, streams: false },
            share: if prefetches { most.div_ceil(kernels).next_multiple_of(MAX_LANES) } else { 0 },
        };
        body(&mut blocks);
        if self.streams {
            order_streams();
        }
    }

    fn factor(&self, operand: &Operand) -> f64 {
        let factor = match operand.factor {
            Number::Zero => 0.0,
            Number::One => 1.0,
            Number::Constant(step) => self.constant(step),
            Number::Scalar(slot) => self.args[slot.into()].alpha,
        };
        if operand.is_negated { -factor } else { factor }
    }

    /// Any will do for work that has none.
    fn activation(&self, work: Work) -> Activation {
        let (Work::Sum(Some(curve)) | Work::Gradient { curve, .. }) = work else { return Activation::relu() };
        self.schedule.activation(curve)
    }

    fn constant(&self, step: u8) -> f64 {
        f64::from_bits(self.schedule.constants[usize::from(step)])
    }
}

impl<V: Vector> Blocks<'_, V> {
    /// Stores `rows` of `columns` elements, from each tensor's offset in `start`.
    ///
    /// # Safety
    /// The output is valid for writing its elements of that rectangle, and each input for reading theirs. So is
    /// `result` if the program uses it, and its rows are contiguous. Each is exactly the output, or apart from it.
    #[inline(never)]
    pub unsafe fn run(&mut self, result: *const V::Real, start: &[usize; TENSORS], rows: usize, columns: usize) {
        self.bases[RESULT] = Address::of(result);
        let width = self.most.min(columns.next_multiple_of(V::LANES));
        let height = if rows * width <= self.most { rows } else { self.most / width };
        let mut row = 0;
        while row < rows {
            let mut column = 0;
            while column < columns {
                for ((tensor, base), start) in self.tensors.iter_mut().zip(&self.bases).zip(start) {
                    tensor.start = base.plus((start + row * tensor.pitch + column * tensor.step) * tensor.dtype.size());
                }
                self.len = width.min(columns - column);
                (self.extent.rows, self.extent.len) = (height.min(rows - row), self.len.max(V::LANES));
                // SAFETY: the block is part of the rectangle, and fits a register.
                unsafe { self.block() };
                column += width;
            }
            row += height;
        }
    }

    /// # Safety
    /// See [`Blocks`].
    #[inline(always)]
    unsafe fn block(&mut self) {
        let (&Evaluator { schedule, blend_after, streams, .. }, passes) = (self.evaluator, self.passes);
        let (len, out) = (self.len, &self.tensors[OUT]);
        // A row that is no whole number of vectors has some elements computed twice, so they must not change meanwhile.
        let is_whole = len.is_multiple_of(V::LANES);
        let is_apart = || self.tensors.iter().filter(|tensor| tensor.start == out.start).count() == 1;
        let is_plain = self.last.1 == 1.0 && schedule.last.factor == Number::One && blend_after == Blend::NONE;
        let direct = out.direct::<V>().filter(|_| is_plain && (is_whole || len > V::LANES && is_apart()));
        let streams_direct = streams && is_whole && direct.is_some_and(Vectors::are_aligned::<V>);

        let mut asked = 0;
        self.extent.streams = false;
        // SAFETY: a schedule writes each register before it reads it, with the kind of value that it reads.
        unsafe {
            for (place, Prepared { pass, job, kernel }) in passes.iter().enumerate() {
                let Some(kernel) = kernel else {
                    self.convert(pass, job);
                    continue;
                };
                if self.share > 0 {
                    self.prefetch(asked);
                    asked += self.share;
                }
                let Some(out) = direct.filter(|_| place + 1 == passes.len()) else {
                    self.set(pass.out, self.register(pass.out.into()).pointer(), self.width(), V::LANES);
                    kernel(job, &self.extent);
                    continue;
                };
                self.set(pass.out, out.start, out.pitch, V::LANES);
                self.extent.streams = streams_direct;
                return kernel(job, &self.extent);
            }
            if schedule.stores_integers {
                return integers::store(self.integers(schedule.last), self.width(), &self.tensors[OUT], len);
            }
            let blend = Blend { alpha: blend_after.alpha * self.last.1, ..blend_after };
            narrow_rows::<V>(&*self.last.0, &self.tensors[OUT], [self.extent.rows, len], blend, streams);
        }
    }

    /// Runs a pass that has no kernel.
    ///
    /// # Safety
    /// See [`Blocks`]. The earlier passes have run.
    #[inline(always)]
    unsafe fn convert(&self, &Pass { work, operands: [a, b, c], out }: &Pass, job: &Job<V::Real>) {
        let (own, width, sizes) = (self.register(out.into()), self.width(), [self.extent.rows, self.len]);
        let held = |dtype, start| Strided { dtype, start, pitch: width, step: 1 };
        // SAFETY: every register holds a block, and that of a pass is none of its operands'.
        unsafe {
            let written = || {
                own.pointer::<i64>().write_bytes(0, sizes[0] * width);
                std::slice::from_raw_parts_mut(own.pointer::<i64>(), sizes[0] * width)
            };
            let widen = |from: &Strided| {
                widen_rows::<V>(from, (own.pointer(), width), sizes, true);
                self.set(out, own.pointer(), width, V::LANES);
            };
            let narrow = |to: &Strided| {
                let (from, factor) = job.operands[0];
                narrow_rows::<V>(&*from, to, sizes, Blend { alpha: factor.to_f64(), beta: 0.0 }, false);
            };
            match work {
                Work::FetchResult if self.evaluator.blend_before.beta != 0.0 => {
                    let sums = Vectors::new::<V>(self.tensors[RESULT].start.pointer(), self.tensors[RESULT].pitch);
                    widen(&self.tensors[OUT]);
                    narrow_rows::<V>(&sums, &held(V::Real::DTYPE, own), sizes, self.evaluator.blend_before, false);
                }
                Work::FetchResult => self.fetch(RESULT, out),
                Work::Fetch(input) => self.fetch(INPUTS + usize::from(input), out),
                Work::Narrow(dtype) => {
                    narrow(&held(dtype, self.spare()));
                    widen(&held(dtype, self.spare()));
                }
                Work::ToReal => widen(&held(DType::I64, Address::of(self.integers(a).as_ptr()))),
                Work::ToInteger => narrow(&held(DType::I64, Address::of(written().as_mut_ptr()))),
                Work::FetchInteger(input) => {
                    integers::fetch(&self.tensors[INPUTS + usize::from(input)], self.len, written(), width)
                }
                Work::Integer(step) => written().fill(self.evaluator.schedule.constants[usize::from(step)] as i64),
                Work::IntegerBinary(function) => {
                    integers::binary(function, self.integers(a), self.integers(b), written())
                }
                Work::IntegerSelect => {
                    integers::select(self.integers(a), self.integers(b), self.integers(c), written())
                }
                Work::Sum(_) | Work::Gradient { .. } | Work::Unary(_) | Work::Binary(_) | Work::Select | Work::Leak => {
                    unreachable!("{work:?} has a kernel")
                }
            }
        }
    }

    /// Has `register` stand for a tensor, which is copied there unless it can be used where it lies.
    ///
    /// # Safety
    /// See [`Blocks`]. The register is free.
    #[inline(always)]
    unsafe fn fetch(&self, tensor: usize, register: u8) {
        let (from, room) = (&self.tensors[tensor], self.register(register.into()).pointer());
        if let Some(direct) = from.direct::<V>().filter(|_| self.len >= V::LANES) {
            return self.set(register, direct.start, direct.pitch, V::LANES);
        }
        // What repeats along a side is copied once.
        let (len, stride) = if from.step == 0 { (V::LANES, 0) } else { (self.len, V::LANES) };
        let (rows, pitch) = if from.pitch == 0 { (1, 0) } else { (self.extent.rows, len.next_multiple_of(V::LANES)) };
        // SAFETY: these are elements of the block, since with step 0 all of a row is its first.
        unsafe { widen_rows::<V>(from, (room, pitch), [rows, len], true) };
        self.set(register, room, pitch, stride);
    }

    /// Asks for a share of what follows this block in each input, so that memory is busy during every pass.
    #[inline(always)]
    fn prefetch(&self, first: usize) {
        let (len, end) = (self.extent.rows * self.len, (first + self.share).min(self.most));
        for &Strided { dtype, start, pitch, step } in &self.tensors[INPUTS..] {
            if step == 1 && (self.extent.rows == 1 || pitch == self.len) {
                let bytes = (len + first) * dtype.size()..(len + end) * dtype.size();
                bytes.step_by(LINE_BYTES).for_each(|byte| prefetch(start.plus(byte).pointer::<u8>()));
            }
        }
    }

    #[inline(always)]
    fn set(&self, register: u8, start: *mut V::Real, pitch: usize, stride: usize) {
        // SAFETY: a schedule has at most a register for each step, and nothing borrows the places between passes.
        unsafe { self.places.add(register.into()).write(Vectors { start, pitch, stride }) }
    }

    /// # Safety
    /// An earlier pass has filled the operand's register with integers.
    #[inline(always)]
    unsafe fn integers(&self, operand: Operand) -> &[i64] {
        let register = self.register(operand.register.expect("every integer has a pass").into());
        // SAFETY: that pass wrote whole rows.
        unsafe { std::slice::from_raw_parts(register.pointer(), self.extent.rows * self.width()) }
    }

    #[inline(always)]
    fn register(&self, register: usize) -> Address {
        self.registers.plus(register * self.register_bytes)
    }

    #[inline(always)]
    fn spare(&self) -> Address {
        self.register(self.evaluator.schedule.registers)
    }

    /// The elements between the rows of a register.
    #[inline(always)]
    fn width(&self) -> usize {
        self.len.next_multiple_of(V::LANES)
    }
}
