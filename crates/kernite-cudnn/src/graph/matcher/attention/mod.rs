//! Attention, in cuDNN's fused form and in the composite ones that NVIDIA's frontend spells out.

mod backward;
mod forward;
mod kept;
mod mask;
mod operands;
mod pattern;
mod scores;
mod steps;

use crate::graph::flow::Flow;
use crate::graph::kind::Kind;
use crate::graph::program::Program;
use crate::status::{Result, failure};

pub fn program(flow: &Flow<'_>) -> Result<Program> {
    let program = match (flow.of_kind(Kind::SdpaForward).next(), flow.of_kind(Kind::Matmul).count()) {
        (Some(fused), _) if flow.nodes.len() == 1 => forward::fused(flow, fused),
        (Some(_), _) => return Err(failure!(NOT_SUPPORTED, "it has other operations beside fused attention")),
        (None, 2) => forward::composite(flow),
        (None, 5) => backward::composite(flow),
        (None, count) => {
            return Err(failure!(NOT_SUPPORTED, "it has {count} products; attention has 2, or 5 backwards"));
        }
    };
    program.map_err(|cause| failure!(NOT_SUPPORTED, "as attention, {}", cause.message))
}
