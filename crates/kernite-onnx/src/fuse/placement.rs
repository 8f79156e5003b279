//! A tensor that is copied whole, as into a join, is written there to begin with.

use super::flow::Flow;
use crate::step::Form;

pub(super) fn elide_copy(flow: &mut Flow<'_>, place: usize) -> Option<()> {
    let copy = flow.step(place).filter(|step| step.formula().is_some_and(|formula| formula.form == Form::Copy))?;
    let (from, to) = (copy.inputs[0], copy.outputs[0]);
    // Kernels are slow on a tensor whose vectors are torn apart.
    let is_alike = from.desc.dtype() == to.desc.dtype() && from.innermost() == to.innermost();
    if !is_alike || !flow.is_internal(&from) || !flow.is_whole(&from) {
        return None;
    }
    let mut moved = Vec::new();
    for user in flow.users(from.buffer).into_iter().filter(|&user| user != place) {
        let mut step = flow.step(user)?.clone();
        for region in step.inputs.iter_mut().chain(&mut step.outputs).filter(|region| region.buffer == from.buffer) {
            *region = region.relocated(&from, &to)?;
        }
        moved.push((user, step));
    }
    flow.take(place);
    moved.into_iter().for_each(|(user, step)| flow.put(user, step));
    Some(())
}
