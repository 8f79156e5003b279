//! Plans keep within what a device allows.

#![allow(unsafe_code)]

use std::sync::Mutex;

use super::capabilities::Level;
use super::launch::KernelLaunch;
use super::runtime::{Function, Value};
use super::*;
use crate::backend::{Address, DeviceInfo, Queue};
use crate::op::spec::sealed::HasSpec;
use crate::op::{BatchNorm, Conv, Convert, Lrn, MatMul, Pool, Softmax};
use crate::{DType, Result, TensorDesc};

const CONDITIONS: Conditions = Conditions { aligned: true, workspace_limit: None, extent: 0, keeps_constants: false };

fn f32s(sizes: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::F32, sizes).unwrap()
}

fn problems(tf32: bool) -> Result<Vec<Problem>> {
    let (x, w, matrix) = (f32s(&[32, 64, 56, 56]), f32s(&[64, 64, 3, 3]), f32s(&[512, 512]));
    let conv = Conv::new().padding([1, 1]).allow_tf32(tf32);
    Ok(vec![
        conv.forward(&x, &w)?.spec().problem(),
        conv.backward_filter(&x, &x, &w)?.spec().problem(),
        conv.groups(64).backward_filter(&x, &x, &f32s(&[64, 1, 3, 3]))?.spec().problem(),
        MatMul::new(&matrix, &matrix)?.allow_tf32(tf32).spec().problem(),
        BatchNorm::new().training(&x)?.spec().problem(),
        Convert::new(&x, &x.channels_last())?.spec().problem(),
        Lrn::new(5).forward(&x)?.spec().problem(),
        Pool::max([2, 2]).forward(&x)?.spec().problem(),
        Softmax::over([1]).forward(&x)?.spec().problem(),
    ])
}

fn willing(problem: &Problem, device: &Capabilities) -> Vec<(String, Recipe)> {
    let request = Request::new(problem, device, CONDITIONS);
    request.bids(device.max_threads).filter_map(|bid| Some((bid.engine, bid.outcome.ok()?))).collect()
}

#[test]
fn without_tf32_every_plan_is_the_strict_one() -> Result<()> {
    let plans = |tf32, allows_tf32| {
        let device = Capabilities { allows_tf32, ..Capabilities::h100(Level::Sm90) };
        problems(tf32).map(|all| Vec::from_iter(all.iter().map(|problem| format!("{:?}", willing(problem, &device)))))
    };
    assert!(plans(true, false)? == plans(false, true)?);
    assert!(plans(true, true)? != plans(false, true)?);
    Ok(())
}

#[test]
fn a_small_device_has_an_engine_for_everything() -> Result<()> {
    for (max_threads, room) in [(128, 1 << 20), (96, 64 << 20), (64, 4 << 20)] {
        let device = Capabilities { max_threads, largest_allocation: Some(room), ..Capabilities::h100(Level::OpenCl) };
        for problem in problems(false)? {
            let recipes = willing(&problem, &device);
            assert!(recipes.iter().any(|(engine, _)| engine != "direct"), "{max_threads} threads for {problem:?}");
            for (engine, recipe) in recipes {
                assert!(recipe.launches().all(|launch| launch.threads <= max_threads), "{engine}");
                assert!(recipe.run.bytes + recipe.pack.bytes <= room, "{engine}");
            }
        }
    }
    Ok(())
}

/// A device whose every kernel turns out to allow only 64 threads. It notes the threads of each launch.
struct Cramped(Capabilities);

static LAUNCHED: Mutex<Vec<usize>> = Mutex::new(Vec::new());

impl Runtime for Cramped {
    fn capabilities(&self) -> &Capabilities {
        &self.0
    }

    fn load(&self, _name: &str, _source: &str) -> Result<Box<dyn Function>> {
        Ok(Box::new(Self(self.0.clone())))
    }
}

impl Function for Cramped {
    fn max_threads(&self) -> usize {
        64
    }

    unsafe fn launch(&self, _: Queue, launch: &KernelLaunch, _: &mut dyn Iterator<Item = Value<'_>>) -> Result<()> {
        LAUNCHED.lock().unwrap().push(launch.threads);
        Ok(())
    }
}

#[rustfmt::skip]
impl Driver for Cramped {
    fn info(&self) -> &DeviceInfo { unreachable!() }
    fn allocate(&self, _: usize) -> Result<Address> { unreachable!() }
    unsafe fn free(&self, _: Address, _: usize) {}
    fn create_queue(&self) -> Result<Queue> { unreachable!() }
    unsafe fn destroy_queue(&self, _: Queue) {}
    unsafe fn write(&self, _: Queue, _: Address, _: &[u8]) -> Result<()> { unreachable!() }
    unsafe fn read(&self, _: Queue, _: Address, _: &mut [u8]) -> Result<()> { unreachable!() }
    fn synchronize(&self, _: Queue) -> Result<()> { unreachable!() }
}

#[test]
fn a_kernel_with_a_lower_limit_of_its_own_is_replaced() -> Result<()> {
    let gpu = Gpu::over(Cramped(Capabilities::h100(Level::OpenCl)));
    for offer in problems(false)?.iter().flat_map(|problem| gpu.offers(problem, CONDITIONS)) {
        let Ok(proposal) = offer.outcome else { continue };
        // SAFETY: this device touches no memory.
        unsafe { proposal.kernel.run(Queue::default(), &Default::default())? };
        let threads = std::mem::take(&mut *LAUNCHED.lock().unwrap());
        assert!(threads.iter().max().is_some_and(|&most| most <= 64), "{}: {threads:?}", offer.engine);
    }
    Ok(())
}
