//! Looking rows up on the device.

use kernite::Device;
use kernite::op::Gather;

use crate::Result;
use crate::exec::{CachedPlans, Slot};

/// Queues `out[i] = scale * table[indices[start + i]]`.
pub(super) fn gather(
    device: &Device,
    table: &Slot,
    indices: &Slot,
    start: Option<&Slot>,
    out: &Slot,
    scale: f64,
) -> Result<()> {
    let operation = Gather::new(&table.desc, &indices.desc, &out.desc)?;
    let plan = device.cached_plan(&if start.is_some() { operation.with_start()? } else { operation })?;
    let start = start.map(Slot::read);
    let start = start.as_ref().map(|start| start.view());
    Ok(plan.run(table.read().view(), indices.read().view(), start, out.write().view().blend(scale, 0.0))?)
}
