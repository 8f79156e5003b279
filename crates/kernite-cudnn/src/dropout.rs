//! Dropout. The caller's states hold a seed and a count of draws, and the reserve space holds a byte for each element.

use std::ffi::c_ulonglong;

use kernite::op::{self, Binary, BinaryFn};
use kernite::{DType, TensorDesc};

use crate::ffi::{Data, In, Out, Owned, Real, lifecycle, store};
use crate::handle::Handle;
use crate::operands::{Operand, Workspace};
use crate::shape::{Shape, same_shape};
use crate::status::{Result, Status, guard, require};

/// Two i64, and room to align them.
const STATES_SIZE: usize = 32;
const STATES_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Default)]
pub struct Dropout {
    probability: f32,
    states: Data,
    seed: c_ulonglong,
}

impl Dropout {
    fn new(probability: f32, states: Data, bytes: usize, seed: c_ulonglong) -> Result<Self> {
        require!((0.0..=1.0).contains(&probability), "the probability is {probability}; expected 0 to 1");
        Workspace { data: states, bytes }.require("states", if states.is_null() { 0 } else { STATES_SIZE })?;
        Ok(Self { probability, states, seed })
    }

    pub fn probability(&self) -> f64 {
        self.probability.into()
    }

    pub fn state(&self) -> Result<Operand> {
        let desc = TensorDesc::strided(DType::I64, &[2], &[1])?;
        Operand::new("the dropout descriptor's states", &desc, self.states.aligned_up(STATES_ALIGNMENT))
    }
}

/// The mask is row-major whatever the tensor is, so the two passes agree on it even if their layouts differ.
fn mask_of(tensor: &TensorDesc) -> TensorDesc {
    tensor.contiguous().with_dtype(DType::U8)
}

fn mask_at(tensor: &Operand, data: Data, bytes: usize) -> Result<Operand> {
    Workspace { data, bytes }.require("the reserve space", tensor.desc.len())?;
    Operand::new("the reserve space", &mask_of(&tensor.desc), data)
}

lifecycle!(Dropout: cudnnCreateDropoutDescriptor, cudnnDestroyDropoutDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnDropoutGetStatesSize(handle: In<Handle>, size: Out<usize>) -> Status {
    guard(|| store!(size = handle.open().map(|_| STATES_SIZE)?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDropoutGetReserveSpaceSize(x: In<Shape>, size: Out<usize>) -> Status {
    guard(|| store!(size = x.desc("x")?.len()))
}

/// With null states this changes only the probability.
#[unsafe(no_mangle)]
extern "C" fn cudnnSetDropoutDescriptor(
    dropout: Owned<Dropout>,
    handle: In<Handle>,
    probability: f32,
    states: Data,
    size: usize,
    seed: c_ulonglong,
) -> Status {
    guard(|| {
        let (handle, new) = (handle.open()?, Dropout::new(probability, states, size, seed)?);
        if states.is_null() {
            return dropout.change(|old| old.probability = probability);
        }
        dropout.set(new)?;
        let start = [seed, 0].map(u64::to_ne_bytes);
        handle.run(|io| Ok(io.output(&new.state()?, (1.0, 0.0))?.write_bytes(&io.lane.stream, start.as_flattened())?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRestoreDropoutDescriptor(
    dropout: Owned<Dropout>,
    handle: In<Handle>,
    probability: f32,
    states: Data,
    size: usize,
    seed: c_ulonglong,
) -> Status {
    guard(|| handle.open().and_then(|_| dropout.set(Dropout::new(probability, states, size, seed)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetDropoutDescriptor(
    dropout: In<Dropout>,
    _handle: In<Handle>,
    probability: Out<f32>,
    states: Out<Data>,
    seed: Out<c_ulonglong>,
) -> Status {
    guard(|| {
        let held = dropout.get("the dropout descriptor")?;
        store!(probability = held.probability, states = held.states, seed = held.seed)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDropoutForward(
    handle: In<Handle>,
    dropout: In<Dropout>,
    x_desc: In<Shape>,
    x: Data,
    y_desc: In<Shape>,
    y: Data,
    reserve: Data,
    reserve_size: usize,
) -> Status {
    guard(|| {
        let (handle, dropout) = (handle.open()?, dropout.get("the dropout descriptor")?);
        let (x, y, state) = (x_desc.at("x", x)?, y_desc.at("y", y)?, dropout.state()?);
        let mask = mask_at(&x, reserve, reserve_size)?;
        let plan = handle.plan(&(Real::new(dropout.probability.into()), x.desc, y.desc), |(probability, x, y)| {
            Ok(op::Dropout::new(x, probability.get())?.with_output(y)?.with_mask(&mask_of(x))?)
        })?;
        handle.run(|io| {
            let (plain, input) = ((1.0, 0.0), io.input(&x)?);
            let (state, y) = (io.output(&state, plain)?, io.output_over(&y, plain, &[&x])?);
            Ok(plan.run_with(io.launch(), input, state, y, io.output(&mask, plain)?)?)
        })
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnDropoutBackward(
    handle: In<Handle>,
    dropout: In<Dropout>,
    dy_desc: In<Shape>,
    dy: Data,
    dx_desc: In<Shape>,
    dx: Data,
    reserve: Data,
    reserve_size: usize,
) -> Status {
    guard(|| {
        let scale = op::Dropout::kept_scale(dropout.get("the dropout descriptor")?.probability.into());
        let (handle, dy, dx) = (handle.open()?, dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        same_shape("dx", &dx.desc, &dy.desc)?;
        let mask = mask_at(&dy, reserve, reserve_size)?;
        let plan =
            handle.plan(&(dy.desc, dx.desc), |(dy, dx)| Ok(Binary::new(BinaryFn::Multiply, dy, &mask_of(dy), dx)?))?;
        handle.run(|io| {
            let dx = io.output_over(&dx, (1.0, 0.0), &[&dy])?;
            Ok(plan.run_with(io.launch(), io.input(&dy)?, io.input(&mask)?.scaled(scale), dx)?)
        })
    })
}
