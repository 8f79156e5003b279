//! One trait over views, in place of candle's three over storage and tensors.

use candle_core::{CpuStorage, CustomOp1, CustomOp2, CustomOp3, Error, Layout, Shape, Tensor};
use kernite::op::Operation;
use kernite::{Device, Launch, Plan, PlanCache, Stream, View};

use crate::Result;
use crate::storage::{Output, view, with_views};

/// A gradient for each input, unless it is not wanted.
pub type Gradients = [Option<Output>; 3];

/// A differentiable function of one to three tensors.
pub trait Function: Send + Sync + 'static {
    const NAME: &'static str;

    fn forward(&self, inputs: &[View<'_>]) -> Result<Output>;

    fn backward(&self, inputs: &[View<'_>], dy: View<'_>, wanted: [bool; 3]) -> Result<Gradients>;
}

/// Calls `run` with the operation's plan and this thread's stream, which keeps its scratch memory between calls.
pub fn launch<O: Operation + 'static>(
    operation: &O,
    run: impl FnOnce(&Plan<O>, Launch<'_>) -> kernite::Result<()>,
) -> Result<()> {
    static PLANS: PlanCache = PlanCache::new();
    thread_local! {
        static STREAM: kernite::Result<Stream> = Device::open("cpu").and_then(|cpu| Stream::new(&cpu));
    }
    let stream = STREAM.with(Clone::clone)?;
    Ok(run(&PLANS.plan(&Device::open("cpu")?, operation)?, Launch::on(&stream))?)
}

pub struct Custom<F>(pub F);

impl<F: Function> Custom<F> {
    fn output(&self, inputs: &[(&CpuStorage, &Layout)]) -> candle_core::Result<(CpuStorage, Shape)> {
        let views: Result<Vec<_>> = inputs.iter().map(|(storage, layout)| view(storage, layout)).collect();
        views.and_then(|views| self.0.forward(&views)).map(Output::into_parts).map_err(Self::error)
    }

    fn gradients(&self, inputs: &[&Tensor], dy: &Tensor) -> candle_core::Result<[Option<Tensor>; 3]> {
        let wanted = [0, 1, 2].map(|index| inputs.get(index).is_some_and(|input| input.track_op()));
        let gradients = with_views(&[&[dy], inputs].concat(), |views| self.0.backward(&views[1..], views[0], wanted));
        Ok(gradients.map_err(Self::error)?.map(|gradient| gradient.map(Output::into_tensor)))
    }

    fn error(cause: impl std::fmt::Display) -> Error {
        Error::msg(format!("{}: {cause}", F::NAME))
    }
}

impl<F: Function> CustomOp1 for Custom<F> {
    fn name(&self) -> &'static str {
        F::NAME
    }

    fn cpu_fwd(&self, a: &CpuStorage, a_layout: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        self.output(&[(a, a_layout)])
    }

    fn bwd(&self, a: &Tensor, _: &Tensor, dy: &Tensor) -> candle_core::Result<Option<Tensor>> {
        self.gradients(&[a], dy).map(|[da, ..]| da)
    }
}

impl<F: Function> CustomOp2 for Custom<F> {
    fn name(&self) -> &'static str {
        F::NAME
    }

    fn cpu_fwd(
        &self,
        a: &CpuStorage,
        a_layout: &Layout,
        b: &CpuStorage,
        b_layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.output(&[(a, a_layout), (b, b_layout)])
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        _: &Tensor,
        dy: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>)> {
        self.gradients(&[a, b], dy).map(|[da, db, _]| (da, db))
    }
}

impl<F: Function> CustomOp3 for Custom<F> {
    fn name(&self) -> &'static str {
        F::NAME
    }

    fn cpu_fwd(
        &self,
        a: &CpuStorage,
        a_layout: &Layout,
        b: &CpuStorage,
        b_layout: &Layout,
        c: &CpuStorage,
        c_layout: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.output(&[(a, a_layout), (b, b_layout), (c, c_layout)])
    }

    fn bwd(
        &self,
        a: &Tensor,
        b: &Tensor,
        c: &Tensor,
        _: &Tensor,
        dy: &Tensor,
    ) -> candle_core::Result<(Option<Tensor>, Option<Tensor>, Option<Tensor>)> {
        self.gradients(&[a, b, c], dy).map(Into::into)
    }
}
