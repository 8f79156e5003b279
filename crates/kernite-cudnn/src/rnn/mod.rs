//! Recurrent networks. The weight space and the reserve space are Kernite's own operands, as they lie.

mod data;
mod descriptor;
mod passes;
