//! One plan for each distinct operation, however many layers, passes and predictors ask for it.

use kernite::op::Operation;
use kernite::{Device, Plan, PlanCache};

static PLANS: PlanCache = PlanCache::new();

pub(crate) trait CachedPlans {
    fn cached_plan<O: Operation + 'static>(&self, operation: &O) -> kernite::Result<Plan<O>>;
}

impl CachedPlans for Device {
    fn cached_plan<O: Operation + 'static>(&self, operation: &O) -> kernite::Result<Plan<O>> {
        PLANS.plan(self, operation)
    }
}
