//! Picking rows by index, which is how a batch is drawn from data that stays on the device.

use super::Problem;
use super::spec::{Parameters, Spec, is_index, operation};
use crate::TensorDesc;
use crate::error::{Result, ensure};

/// Operand slots.
pub(crate) mod slot {
    pub const TABLE: usize = 0;
    pub const INDICES: usize = 1;
    /// One element, of the type of the indices.
    pub const START: usize = 2;
    pub const OUT: usize = 3;
}

operation! {
    /// `out[i] = table[indices[start + i]]` along the first axis, converted as [`Convert`](super::Convert) does.
    ///
    /// A position outside `indices`, or an index outside `table`, gives a row of zeros.
    Gather
}

impl Gather {
    /// `indices` has one axis, of i32 or i64. `out` has the sizes of `table` after the first axis.
    pub fn new(table: &TensorDesc, indices: &TensorDesc, out: &TensorDesc) -> Result<Self> {
        ensure!(indices.rank() == 1, "indices has {} axes; expected 1", indices.rank());
        ensure!(
            table.rank() > 0 && table.sizes().get(1..) == out.sizes().get(1..),
            "out has sizes {:?}; expected rows like those of table, {:?}",
            out.sizes(),
            table.sizes()
        );
        is_index("indices", indices)?;
        let spec =
            Spec::new("gather", Rows).input(slot::TABLE, "table", table).input(slot::INDICES, "indices", indices);
        spec.output(slot::OUT, "out", out).checked().map(Self)
    }

    /// Has runs take `start`, one element of the indices' type, so that a recording can move along them.
    pub fn with_start(self) -> Result<Self> {
        let start = TensorDesc::new(self.0.desc(slot::INDICES).dtype(), &[1])?;
        Ok(Self(self.0.input(slot::START, "start", &start)))
    }
}

#[derive(Debug)]
struct Rows;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct GatherProblem {
    pub table: TensorDesc,
    pub indices: TensorDesc,
    pub has_start: bool,
    pub out: TensorDesc,
}

impl Parameters for Rows {
    fn problem(&self, spec: &Spec) -> Problem {
        let [table, indices, out] = [slot::TABLE, slot::INDICES, slot::OUT].map(|slot| *spec.desc(slot));
        Problem::Gather(GatherProblem { table, indices, has_start: spec.get(slot::START).is_some(), out })
    }
}
