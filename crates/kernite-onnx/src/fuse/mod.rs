//! Passes that make a trace's steps fewer and its buffers smaller.

mod attention;
mod epilogues;
mod flow;
mod formulas;
mod placement;

use flow::Flow;

use crate::step::{Buffer, Step};

pub(crate) fn fuse(buffers: &mut Vec<Buffer>, steps: Vec<Step>) -> Vec<Step> {
    let mut flow = Flow::new(buffers, steps);
    flow.drop_dead_steps();
    flow.rewrite(attention::fuse);
    flow.drop_dead_steps();
    flow.rewrite(|flow, place| formulas::merge(flow, place).or_else(|| epilogues::attach(flow, place)));
    flow.rewrite(placement::elide_copy);
    flow.into_steps()
}
