//! Pooling.

use std::ffi::c_int;

use kernite::TensorDesc;
use kernite::op::Pool;

use crate::ffi::{Data, In, Ints, Out, Owned, PerAxis, Scalar, at_least, flag, lifecycle, store, variant};
use crate::handle::Handle;
use crate::operands::Operand;
use crate::shape::{Shape, store_four, store_sizes};
use crate::status::{Result, Status, guard, require};

const AVERAGE_WITH_PADDING: c_int = 1;
const AVERAGE_WITHOUT_PADDING: c_int = 2;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Pooling {
    mode: c_int,
    propagate_nan: bool,
    window: PerAxis,
    padding: PerAxis,
    stride: PerAxis,
}

impl Pooling {
    fn new(mode: c_int, nan: c_int, window: &[c_int], padding: &[c_int], stride: &[c_int]) -> Result<Self> {
        Ok(Self {
            mode: variant("the pooling mode", mode, 4)?,
            propagate_nan: flag("the NaN option", nan)?,
            window: PerAxis::new("the window", window, 1)?,
            padding: PerAxis::new("the padding", padding, 0)?,
            stride: PerAxis::new("the stride", stride, 1)?,
        })
    }

    fn is_average(&self) -> bool {
        matches!(self.mode, AVERAGE_WITH_PADDING | AVERAGE_WITHOUT_PADDING)
    }

    fn operation(&self) -> Pool {
        let pool = if self.is_average() { Pool::average(self.window) } else { Pool::max(self.window) };
        let pool = pool.stride(self.stride).padding(self.padding).propagate_nan(self.propagate_nan);
        pool.count_padding(self.mode == AVERAGE_WITH_PADDING)
    }

    /// The caller's output decides how many windows there are: it may be rounded up or cut short.
    fn onto(&self, y: &TensorDesc) -> Pool {
        self.operation().output_size(&y.sizes()[2..])
    }
}

impl In<Pooling> {
    fn settings(&self) -> Result<Pooling> {
        let pooling = *self.get("the pooling descriptor")?;
        require!(pooling.window.len() > 0, "the pooling descriptor has not been set");
        Ok(pooling)
    }

    fn output(&self, x: &In<Shape>) -> Result<TensorDesc> {
        Ok(*self.settings()?.operation().forward(x.desc("x")?)?.output())
    }
}

lifecycle!(Pooling: cudnnCreatePoolingDescriptor, cudnnDestroyPoolingDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetPooling2dDescriptor(
    pooling: Owned<Pooling>,
    mode: c_int,
    nan: c_int,
    window_h: c_int,
    window_w: c_int,
    pad_h: c_int,
    pad_w: c_int,
    stride_h: c_int,
    stride_w: c_int,
) -> Status {
    guard(|| pooling.set(Pooling::new(mode, nan, &[window_h, window_w], &[pad_h, pad_w], &[stride_h, stride_w])?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetPoolingNdDescriptor(
    pooling: Owned<Pooling>,
    mode: c_int,
    nan: c_int,
    axes: c_int,
    window: Ints,
    padding: Ints,
    stride: Ints,
) -> Status {
    guard(|| {
        let axes = PerAxis::count("the number of axes", axes)?;
        let (window, padding) = (window.get("the window", axes)?, padding.get("the padding", axes)?);
        pooling.set(Pooling::new(mode, nan, window, padding, stride.get("the stride", axes)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetPooling2dDescriptor(
    pooling: In<Pooling>,
    mode: Out<c_int>,
    nan: Out<c_int>,
    window_h: Out<c_int>,
    window_w: Out<c_int>,
    pad_h: Out<c_int>,
    pad_w: Out<c_int>,
    stride_h: Out<c_int>,
    stride_w: Out<c_int>,
) -> Status {
    guard(|| {
        let held = pooling.settings()?;
        require!(held.window.len() == 2, "the pooling has {} axes; expected 2", held.window.len());
        store!(
            mode = held.mode,
            nan = held.propagate_nan.into(),
            window_h = held.window.int(0),
            window_w = held.window.int(1),
            pad_h = held.padding.int(0),
            pad_w = held.padding.int(1),
            stride_h = held.stride.int(0),
            stride_w = held.stride.int(1)
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetPoolingNdDescriptor(
    pooling: In<Pooling>,
    requested: c_int,
    mode: Out<c_int>,
    nan: Out<c_int>,
    axes: Out<c_int>,
    window: Out<c_int>,
    padding: Out<c_int>,
    stride: Out<c_int>,
) -> Status {
    guard(|| {
        let (held, most) = (pooling.settings()?, at_least("the number of axes requested", requested, 0)?);
        store!(mode = held.mode, nan = held.propagate_nan.into(), axes = held.window.len() as c_int;
            [window] = held.window.first(most), [padding] = held.padding.first(most), [stride] = held.stride.first(most))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetPooling2dForwardOutputDim(
    pooling: In<Pooling>,
    x: In<Shape>,
    n: Out<c_int>,
    c: Out<c_int>,
    h: Out<c_int>,
    w: Out<c_int>,
) -> Status {
    guard(|| store_four(pooling.output(&x)?.sizes(), [n, c, h, w]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetPoolingNdForwardOutputDim(
    pooling: In<Pooling>,
    x: In<Shape>,
    axes: c_int,
    sizes: Out<c_int>,
) -> Status {
    guard(|| store_sizes(pooling.output(&x)?.sizes(), axes, sizes))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnPoolingForward(
    handle: In<Handle>,
    pooling: In<Pooling>,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (handle, x, y) = (handle.open()?, x_desc.at("x", x)?, y_desc.at("y", y)?);
        let key = (pooling.settings()?, x.desc, y.desc);
        let plan = handle.plan(&key, |(pooling, x, y)| Ok(pooling.onto(y).forward(x)?.with_output(y)?))?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&x)?, io.output(&y, y.blend(&alpha, &beta)?)?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnPoolingBackward(
    handle: In<Handle>,
    pooling: In<Pooling>,
    alpha: Scalar,
    y_desc: In<Shape>,
    _y: Data,
    dy_desc: In<Shape>,
    dy: Data,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    dx_desc: In<Shape>,
    dx: Data,
) -> Status {
    guard(|| {
        let (handle, pooling) = (handle.open()?, pooling.settings()?);
        let (dy, dx) = (dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        x_desc.resembles("x", &dx)?;
        y_desc.resembles("y", &dy)?;
        // An average never reads x, which may then be null, so dx stands in for it.
        let x = if pooling.is_average() { Operand { name: "x", ..dx } } else { x_desc.at("x", x)? };
        let plan = handle.plan(&(pooling, x.desc, dy.desc, dx.desc), |(pooling, x, dy, dx)| {
            Ok(pooling.onto(dy).backward(x, dy)?.with_output(dx)?)
        })?;
        handle.run(|io| {
            let (dy, maxima) = (io.input(&dy)?, (!pooling.is_average()).then(|| io.input(&x)).transpose()?);
            let dx = io.output(&dx, dx.blend(&alpha, &beta)?)?;
            Ok(plan.run_with(io.launch(), maxima.map_or_else(|| io.input(&x), Ok)?, dy, dx)?)
        })
    })
}
