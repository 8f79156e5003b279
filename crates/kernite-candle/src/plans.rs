//! Each thread's plans and scratch memory, kept from one call to the next.

use std::any::Any;
use std::cell::RefCell;
use std::collections::HashMap;

use kernite::op::Operation;
use kernite::{Device, Launch, Plan, Stream};

use crate::Result;

/// Past this many, the plans are all made afresh.
const MOST_PLANS: usize = 1024;

thread_local! {
    static STREAM: kernite::Result<Stream> = Device::open("cpu").and_then(|cpu| Stream::new(&cpu));
    /// By the operation's `Display` form, which names the whole problem.
    static PLANS: RefCell<HashMap<String, Box<dyn Any>>> = RefCell::default();
}

/// Calls `run` with the operation's plan, and this thread's stream.
pub fn launch<O: Operation + 'static>(
    operation: &O,
    run: impl FnOnce(&Plan<O>, Launch<'_>) -> kernite::Result<()>,
) -> Result<()> {
    let plan = PLANS.with_borrow_mut(|plans| -> Result<Plan<O>> {
        let problem = operation.to_string();
        if let Some(plan) = plans.get(&problem).and_then(|plan| plan.downcast_ref::<Plan<O>>()) {
            return Ok(plan.clone());
        } else if plans.len() == MOST_PLANS {
            plans.clear();
        }
        let plan = Device::open("cpu")?.plan(operation)?;
        plans.insert(problem, Box::new(plan.clone()));
        Ok(plan)
    })?;
    Ok(run(&plan, Launch::on(&STREAM.with(Clone::clone)?))?)
}
