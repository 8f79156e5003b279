//! A run on the CPU after the first allocates nothing.

#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;

use kernite::PlanOptions;
use kernite::op::{Activation, BatchNorm, Lrn, Pool, Softmax};

use super::{Layer, cpu, filled};

thread_local!(static ALLOCATIONS: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call goes on to the system's allocator as it came.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the layout is not empty, as both allocators require.
        unsafe { System.alloc(layout) }
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the layout is not empty, as both allocators require.
        unsafe { System.alloc_zeroed(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the system's allocator gave this pointer for this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[track_caller]
fn allocates_only_at_first(name: &str, mut run: impl FnMut() -> kernite::Result<()>) {
    run().unwrap();
    let before = ALLOCATIONS.get();
    run().unwrap();
    assert_eq!(ALLOCATIONS.get(), before, "{name} allocated");
}

#[test]
fn later_runs_allocate_nothing() -> kernite::Result<()> {
    let device = cpu();
    // Other tests borrow the default stream's scratch.
    let stream = kernite::Stream::new(&device)?;
    let on = || kernite::Launch::on(&stream);
    let layer = Layer::new(&device, 0);
    let (x, mut y) = (layer.blank(), layer.blank());
    for candidate in device.candidates(&layer.operation, &PlanOptions::new()).iter().filter(|it| it.refusal().is_none())
    {
        let plan = device.plan_with(&layer.operation, &PlanOptions::new().engine(candidate.engine()))?;
        allocates_only_at_first(plan.engine(), || plan.run_with(on(), layer.x.view(), layer.w.view(), y.view_mut()));
    }
    let plan = device.plan(&layer.operation)?;
    let recording = stream.record(|| plan.run_with(on(), layer.x.view(), layer.w.view(), y.view_mut()))?;
    allocates_only_at_first("a replay", || recording.replay());
    let plan = kernite::AnyPlan::from(plan);
    allocates_only_at_first("any plan", || {
        plan.run_with(on(), &[layer.x.view(), layer.w.view()], &mut [y.view_mut()], &[])
    });
    macro_rules! each {
        ($($settings:expr),*) => {$(
            let plan = device.plan(&$settings.forward(x.desc())?)?;
            allocates_only_at_first(plan.engine(), || plan.run_with(on(), x.view(), y.view_mut()));
        )*};
    }
    each!(Activation::gelu(), Lrn::new(5), Softmax::over([1]), Pool::max([3, 3]).stride([1, 1]).padding([1, 1]));
    let (norm, ones) =
        (device.plan(&BatchNorm::new().training(x.desc())?.without_saved_statistics())?, filled(&device, &[32], 1.0));
    allocates_only_at_first("batch norm", || {
        norm.run_with(on(), x.view(), ones.view(), ones.view(), None, y.view_mut(), None, None)
    });
    Ok(())
}
