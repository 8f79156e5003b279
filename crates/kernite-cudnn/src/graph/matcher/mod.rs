//! From a graph to a program, by its data flow alone. Nothing here knows a device.

mod attention;
mod formula;
mod mode;
mod single;

use super::flow::Flow;
use super::kind::Kind;
use super::program::Program;
use crate::status::{Result, failure};

/// `tf32` lets a convolution or a product of f32 use tensor cores.
pub fn program(flow: &Flow<'_>, tf32: bool) -> Result<Program> {
    if let Some(foreign) = flow.nodes.iter().find(|node| matches!(node.kind(), Kind::Foreign(_))) {
        let code = foreign.kind().code();
        return Err(failure!(NOT_SUPPORTED, "it has an operation of descriptor type {code}, which Kernite lacks"));
    }
    let is_attention = flow.of_kind(Kind::SdpaForward).count() > 0 || flow.of_kind(Kind::Matmul).count() > 1;
    if is_attention { attention::program(flow) } else { single::program(flow, tf32) }
}
