//! Local response normalisation across channels.

use std::ffi::{c_int, c_uint};

use kernite::op;

use crate::ffi::{Data, In, Out, Owned, Real, Scalar, lifecycle, store};
use crate::handle::Handle;
use crate::shape::Shape;
use crate::status::{Result, Status, guard, require};

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Lrn {
    window: c_uint,
    alpha: Real,
    beta: Real,
    k: Real,
}

impl Default for Lrn {
    fn default() -> Self {
        Self { window: 5, alpha: Real::new(1e-4), beta: Real::new(0.75), k: Real::new(2.0) }
    }
}

impl Lrn {
    fn operation(&self) -> op::Lrn {
        op::Lrn::new(self.window as usize).alpha(self.alpha.get()).beta(self.beta.get()).k(self.k.get())
    }
}

impl In<Lrn> {
    fn settings(&self, mode: c_int) -> Result<Lrn> {
        require!(mode == 0, "the LRN mode is {mode}; expected 0");
        self.get("the LRN descriptor").copied()
    }
}

lifecycle!(Lrn: cudnnCreateLRNDescriptor, cudnnDestroyLRNDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetLRNDescriptor(lrn: Owned<Lrn>, window: c_uint, alpha: f64, beta: f64, k: f64) -> Status {
    guard(|| {
        require!((1..=1 << 30).contains(&window), "the window is {window}; expected 1 to 2^30");
        require!(k >= 1e-5, "k is {k}; expected at least 1e-5");
        require!(beta >= 0.01, "beta is {beta}; expected at least 0.01");
        lrn.set(Lrn { window, alpha: Real::new(alpha), beta: Real::new(beta), k: Real::new(k) })
    })
}

/// Unlike other getters, this one skips a null place.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetLRNDescriptor(
    lrn: In<Lrn>,
    window: Out<c_uint>,
    alpha: Out<f64>,
    beta: Out<f64>,
    k: Out<f64>,
) -> Status {
    fn offer<T>(place: Out<T>, value: T) -> Result {
        store!(place = value)
    }
    guard(|| {
        let held = lrn.settings(0)?;
        let _ = (offer(window, held.window), offer(alpha, held.alpha.get()));
        let _ = (offer(beta, held.beta.get()), offer(k, held.k.get()));
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnLRNCrossChannelForward(
    handle: In<Handle>,
    lrn: In<Lrn>,
    mode: c_int,
    alpha: Scalar,
    x_desc: In<Shape>,
    x: Data,
    beta: Scalar,
    y_desc: In<Shape>,
    y: Data,
) -> Status {
    guard(|| {
        let (handle, x, y) = (handle.open()?, x_desc.at("x", x)?, y_desc.at("y", y)?);
        let key = (lrn.settings(mode)?, x.desc, y.desc);
        let plan = handle.plan(&key, |(lrn, x, y)| Ok(lrn.operation().forward(x)?.with_output(y)?))?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&x)?, io.output(&y, y.blend(&alpha, &beta)?)?)?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnLRNCrossChannelBackward(
    handle: In<Handle>,
    lrn: In<Lrn>,
    mode: c_int,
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
        let (handle, x, dy, dx) = (handle.open()?, x_desc.at("x", x)?, dy_desc.at("dy", dy)?, dx_desc.at("dx", dx)?);
        y_desc.resembles("y", &dy)?;
        let key = (lrn.settings(mode)?, x.desc, dy.desc, dx.desc);
        let plan = handle.plan(&key, |(lrn, x, dy, dx)| Ok(lrn.operation().backward(x, dy)?.with_output(dx)?))?;
        let blend = dx.blend(&alpha, &beta)?;
        handle.run(|io| Ok(plan.run_with(io.launch(), io.input(&x)?, io.input(&dy)?, io.output(&dx, blend)?)?))
    })
}
