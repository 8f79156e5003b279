//! The operators that run on the device, in files by family.

mod activation;
mod arithmetic;
mod cast;
mod composite;
mod conv;
mod einsum;
mod layout;
mod microsoft;
mod norm;
mod pad;
mod pool;
mod product;
mod quantise;
mod recurrent;
mod reduce;
mod resize;
mod transformer;
mod window;

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::trace::Operator;

type Table = &'static [(&'static str, Operator)];

const FAMILIES: &[Table] = &[
    activation::OPERATORS,
    arithmetic::OPERATORS,
    cast::OPERATORS,
    composite::OPERATORS,
    conv::OPERATORS,
    einsum::OPERATORS,
    layout::OPERATORS,
    microsoft::OPERATORS,
    norm::OPERATORS,
    pad::OPERATORS,
    pool::OPERATORS,
    product::OPERATORS,
    quantise::OPERATORS,
    recurrent::OPERATORS,
    reduce::OPERATORS,
    resize::OPERATORS,
    transformer::OPERATORS,
];

pub(crate) fn find(operator: &str) -> Option<Operator> {
    static ALL: LazyLock<FxHashMap<&str, Operator>> =
        LazyLock::new(|| FAMILIES.iter().copied().flatten().copied().collect());
    ALL.get(operator).copied()
}

/// The inputs whose values, and not just whose shapes, an operator needs while it is traced.
pub(crate) fn inputs_that_shape(operator: &str) -> &'static [usize] {
    match operator {
        "ConstantOfShape" | "If" | "BlackmanWindow" | "HammingWindow" | "HannWindow" => &[0],
        "Range" => &[0, 1, 2],
        "AffineGrid" | "CenterCropPad" | "Expand" | "Reshape" | "Split" | "Squeeze" | "Tile" | "Unsqueeze" => &[1],
        "com.microsoft.GroupQueryAttention" => &[5, 6],
        "Pad" => &[1, 3],
        "Resize" => &[1, 2, 3],
        "Slice" => &[1, 2, 3, 4],
        _ if operator.starts_with("Reduce") => &[1],
        _ => &[],
    }
}
