//! The graph API.
//!
//! ```text
//! object ─ descriptor ─▶ flow ─ matcher ─▶ program ─ engines ─▶ execute
//! ```
//!
//! Descriptors are plain data. Finalising a graph matches it to a program, with no device; finalising a plan compiles
//! that. A plan never changes, so any threads may execute it at once, each with its own handle and workspace.

mod attribute;
mod descriptor;
mod engines;
mod execute;
mod finalise;
mod flow;
mod foresight;
mod kind;
mod layer;
mod matcher;
mod object;
mod pack;
mod program;
mod stored;

use std::ffi::c_int;

use self::execute::Executable;
use self::kind::Kind;
use self::object::{Backend, Elements};
use crate::ffi::{In, Out, store};
use crate::handle::Handle;
use crate::status::{Result, Status, failure, guard};

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendCreateDescriptor(kind: c_int, descriptor: Out<Backend>) -> Status {
    guard(|| store!(descriptor = Backend::create(Kind::new(kind)?)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendDestroyDescriptor(descriptor: Backend) -> Status {
    guard(|| descriptor.destroy())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendInitialize(descriptor: Backend) -> Status {
    guard(|| descriptor.initialise())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendFinalize(descriptor: Backend) -> Status {
    guard(|| descriptor.finalise())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendSetAttribute(
    descriptor: Backend,
    attribute: c_int,
    element_type: c_int,
    count: i64,
    elements: Elements,
) -> Status {
    guard(|| descriptor.set(attribute, element_type, count, elements))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendGetAttribute(
    descriptor: Backend,
    attribute: c_int,
    element_type: c_int,
    requested: i64,
    count: Out<i64>,
    elements: Elements,
) -> Status {
    guard(|| {
        let found = descriptor.get(attribute, element_type, requested, elements)?;
        count.write_if_wanted(found as i64);
        Ok(())
    })
}

fn executable(plan: &Backend) -> Result<&Executable> {
    let plan = plan.finalised("the plan")?;
    plan.outcome().ok_or_else(|| failure!(BAD_PARAM, "the plan is a {:?} descriptor", plan.kind))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnBackendExecute(handle: In<Handle>, plan: Backend, pack: Backend) -> Status {
    guard(|| executable(&plan)?.run(handle.open()?, pack.pack()?))
}

/// No variant pack overrides shapes, so the plan alone decides.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetExecutionPlanWorkspaceSize(
    handle: In<Handle>,
    plan: Backend,
    _pack: Backend,
    size: Out<usize>,
) -> Status {
    guard(|| store!(size = handle.open().and(executable(&plan))?.workspace))
}
