//! Single passes of layers on another library's host memory and OpenMP threads, for `kernite.torch`.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_uint, c_void};
use std::ptr::{with_exposed_provenance, with_exposed_provenance_mut};
use std::sync::OnceLock;

use kernite::op::{BatchNorm, Conv, Epilogue, Operation, Pool, Reduce, Reduction};
use kernite::{AnyPlan, Device, Plan, TensorDesc, View, ViewMut};
use pyo3::prelude::*;

use crate::error::{Result, invalid};

/// A type's name, the sizes and the strides.
struct Layout(TensorDesc);

impl FromPyObject<'_, '_> for Layout {
    type Error = PyErr;

    fn extract(object: Borrowed<'_, '_, PyAny>) -> PyResult<Self> {
        let (dtype, sizes, strides): (String, Vec<usize>, Vec<usize>) = object.extract()?;
        let desc = dtype.parse().and_then(|dtype| TensorDesc::strided(dtype, &sizes, &strides));
        Ok(Self(desc.map_err(crate::error::Raised::from)?))
    }
}

#[derive(FromPyObject)]
struct ConvSettings {
    stride: Vec<usize>,
    padding: Vec<usize>,
    dilation: Vec<usize>,
    groups: usize,
}

impl ConvSettings {
    fn conv(self) -> Conv {
        Conv::new().stride(self.stride).padding(self.padding).dilation(self.dilation).groups(self.groups)
    }
}

#[derive(FromPyObject)]
struct PoolSettings {
    window: Vec<usize>,
    stride: Vec<usize>,
    padding: Vec<usize>,
    ceil_mode: bool,
    /// `None` for a maximum.
    count_padding: Option<bool>,
}

impl PoolSettings {
    fn pool(self) -> Pool {
        let pool = match self.count_padding {
            Some(counts) => Pool::average(self.window).count_padding(counts),
            None => Pool::max(self.window),
        };
        pool.stride(self.stride).padding(self.padding).ceil_mode(self.ceil_mode)
    }
}

struct OpenMp {
    parallel: unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint),
    thread_number: unsafe extern "C" fn() -> c_int,
}

static OPEN_MP: OnceLock<OpenMp> = OnceLock::new();

fn broadcast(mut body: &(dyn Fn(usize) + Sync)) {
    extern "C" fn enter(body: *mut c_void) {
        // SAFETY: `broadcast` passes the address of its argument, and waits. The function takes nothing.
        unsafe { (*body.cast::<&(dyn Fn(usize) + Sync)>())((OPEN_MP.wait().thread_number)() as usize) }
    }
    // SAFETY: this is how GCC starts a parallel region. A count of 0 takes the whole team, which need not then resize.
    unsafe { (OPEN_MP.wait().parallel)(enter, (&raw mut body).cast(), 0, 0) }
}

/// Plans layers for a number of OpenMP's threads.
#[pyclass(frozen)]
pub struct Planner {
    device: Device,
    threads: usize,
}

impl Planner {
    fn plan<O: Operation>(&self, operation: O) -> Result<Layer>
    where
        Plan<O>: Into<AnyPlan>,
    {
        // SAFETY: OpenMP numbers its threads and joins them, and the layer runs the plan with this count alone.
        let plan = unsafe { kernite::with_threads(self.threads, broadcast, || self.device.plan(&operation)) }?;
        Ok(Layer { plan: plan.into(), threads: self.threads })
    }
}

fn gapless(desc: &TensorDesc, channels_last: bool) -> TensorDesc {
    if channels_last { desc.channels_last() } else { desc.contiguous() }
}

/// Plans an operation with its main output in one of the two gapless layouts.
macro_rules! plan_into {
    ($planner:ident, $operation:expr, $channels_last:expr) => {{
        let operation = $operation;
        let output = gapless(operation.output(), $channels_last);
        $planner.plan(operation.with_output(&output)?)
    }};
}

#[pymethods]
impl Planner {
    /// `open_mp` has the addresses of `GOMP_parallel` and `omp_get_thread_num`.
    #[new]
    fn new(threads: usize, open_mp: [usize; 2]) -> Result<Self> {
        let functions = open_mp.map(with_exposed_provenance::<c_void>);
        // SAFETY: the package looks these two up by name, in a library that stays loaded.
        #[expect(clippy::missing_transmute_annotations)]
        OPEN_MP.get_or_init(|| unsafe {
            OpenMp { parallel: std::mem::transmute(functions[0]), thread_number: std::mem::transmute(functions[1]) }
        });
        Ok(Self { device: Device::open("cpu")?, threads })
    }

    fn conv(&self, settings: ConvSettings, x: Layout, w: Layout, bias: Option<Layout>, last: bool) -> Result<Layer> {
        match bias {
            Some(bias) => plan_into!(self, settings.conv().fused(&x.0, &w.0, &Epilogue::new().bias(&bias.0))?, last),
            None => plan_into!(self, settings.conv().forward(&x.0, &w.0)?, last),
        }
    }

    fn transposed(&self, settings: ConvSettings, x: Layout, w: Layout, extra: Vec<usize>, last: bool) -> Result<Layer> {
        plan_into!(self, settings.conv().transposed(&x.0, &w.0, extra)?, last)
    }

    fn data_gradient(&self, settings: ConvSettings, dy: Layout, w: Layout, x: Layout, last: bool) -> Result<Layer> {
        self.plan(settings.conv().backward_data(&dy.0, &w.0, &gapless(&x.0, last))?)
    }

    fn filter_gradient(&self, settings: ConvSettings, x: Layout, dy: Layout, w: Layout, last: bool) -> Result<Layer> {
        self.plan(settings.conv().backward_filter(&x.0, &dy.0, &gapless(&w.0, last))?)
    }

    fn bias_gradient(&self, dy: Layout) -> Result<Layer> {
        let sizes = dy.0.sizes().iter().enumerate().map(|(axis, &size)| if axis == 1 { size } else { 1 });
        self.plan(Reduce::new(Reduction::Sum, &dy.0, &TensorDesc::new(dy.0.dtype(), &Vec::from_iter(sizes))?)?)
    }

    fn pool(&self, settings: PoolSettings, x: Layout) -> Result<Layer> {
        plan_into!(self, settings.pool().forward(&x.0)?, false)
    }

    fn pool_gradient(&self, settings: PoolSettings, x: Layout, dy: Layout) -> Result<Layer> {
        plan_into!(self, settings.pool().backward(&x.0, &dy.0)?, false)
    }

    fn pool_with_indices(&self, settings: PoolSettings, x: Layout) -> Result<Layer> {
        plan_into!(self, settings.pool().with_indices(&x.0)?, false)
    }

    fn norm(&self, epsilon: f64, x: Layout, training: bool, tracks: bool, last: bool) -> Result<Layer> {
        let norm = BatchNorm::new().epsilon(epsilon);
        match (training, tracks) {
            (true, true) => plan_into!(self, norm.training(&x.0)?.with_running_statistics(), last),
            (true, false) => plan_into!(self, norm.training(&x.0)?, last),
            (false, _) => plan_into!(self, norm.inference(&x.0)?, last),
        }
    }

    fn norm_gradient(&self, epsilon: f64, x: Layout, dy: Layout, training: bool, last: bool) -> Result<Layer> {
        let gradient = if training { BatchNorm::backward } else { BatchNorm::backward_frozen };
        plan_into!(self, gradient(&BatchNorm::new().epsilon(epsilon), &x.0, &dy.0)?, last)
    }
}

/// One planned pass. Its operands come in the order of the operation's `run`.
#[pyclass(frozen)]
pub struct Layer {
    plan: AnyPlan,
    threads: usize,
}

/// The outputs of a batch norm that come before its running statistics.
const BEFORE_RUNNING: usize = 3;

#[pymethods]
impl Layer {
    /// The sizes and strides of each output.
    fn outputs(&self) -> Vec<(&[usize], &[usize])> {
        self.plan.outputs().map(|(_, desc)| (desc.sizes(), desc.strides())).collect()
    }

    /// `addresses` has the inputs and then the outputs, each laid out as planned. Nothing can check that.
    #[pyo3(signature = (addresses, momentum = 1.0))]
    fn run(&self, py: Python<'_>, addresses: Vec<usize>, momentum: f64) -> Result<()> {
        let (plan, device) = (&self.plan, self.plan.device());
        let (read, written) = addresses.split_at_checked(plan.inputs().count()).ok_or_else(|| invalid("too few"))?;
        let input = |((_, desc), &address)| {
            // SAFETY: the package holds a tensor of this layout at each address until the call returns.
            unsafe { View::from_raw(device, desc, with_exposed_provenance(address)) }
        };
        let output = |(index, ((_, desc), &address)): (usize, ((&str, &TensorDesc), &usize))| {
            ask_for_huge_pages(address, desc.span_bytes());
            // SAFETY: as for the inputs, and each is a new tensor or a running statistic.
            let view = unsafe { ViewMut::from_raw(device, desc, with_exposed_provenance_mut(address)) }?;
            Ok(if index < BEFORE_RUNNING { view } else { view.blend(momentum, 1.0 - momentum) })
        };
        let work = || {
            let inputs = plan.inputs().zip(read).map(input).collect::<kernite::Result<Vec<_>>>()?;
            let outputs = plan.outputs().zip(written).enumerate().map(output);
            plan.run(&inputs, &mut outputs.collect::<kernite::Result<Vec<_>>>()?, &[])
        };
        // SAFETY: OpenMP numbers its threads and joins them, and the plan was made with this count.
        Ok(py.detach(|| unsafe { kernite::with_threads(self.threads, broadcast, work) })?)
    }
}

/// A large tensor is often fresh from the system, and faulting it in 4 KiB at a time takes longer than filling it.
#[cfg(target_os = "linux")]
fn ask_for_huge_pages(address: usize, bytes: usize) {
    const HUGE_PAGE: usize = 2 << 20;
    let (start, end) = (address.next_multiple_of(HUGE_PAGE), (address + bytes) / HUGE_PAGE * HUGE_PAGE);
    if start < end {
        // SAFETY: the advice changes no contents, and may be refused.
        unsafe { libc::madvise(with_exposed_provenance_mut(start), end - start, libc::MADV_HUGEPAGE) };
    }
}

#[cfg(not(target_os = "linux"))]
fn ask_for_huge_pages(_address: usize, _bytes: usize) {}
