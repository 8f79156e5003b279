//! The descriptor of a batch of sequences.

use std::ffi::c_int;

use kernite::{DType, TensorDesc, bf16, f16};

use crate::ffi::{In, Ints, Out, Owned, Scalar, at_least, lifecycle, store, variant};
use crate::shape::{dtype, type_code};
use crate::status::{Result, Status, failure, guard, require};

const PACKED: c_int = 1;
const BATCH_MAJOR: c_int = 2;

#[derive(Default)]
pub struct Sequences(Option<Batch>);

pub struct Batch {
    pub dtype: DType,
    layout: c_int,
    pub steps: usize,
    pub lengths: Vec<c_int>,
    pub features: usize,
    pub padding: f64,
}

impl In<Sequences> {
    pub fn batch(&self, name: &str) -> Result<&Batch> {
        self.get(name)?.0.as_ref().ok_or_else(|| failure!(BAD_PARAM, "{name} has not been set"))
    }
}

impl Batch {
    /// Full sequences need no lengths, whatever their layout, and so no copy from the host.
    pub fn is_ragged(&self) -> bool {
        self.lengths.iter().any(|&length| length as usize != self.steps)
    }

    pub fn is_packed(&self) -> bool {
        self.layout == PACKED && self.is_ragged()
    }

    /// With each vector cut into `features`.
    pub fn desc(&self, features: &[usize]) -> Result<TensorDesc> {
        let (steps, batch, rows) = (self.steps, self.lengths.len(), self.lengths.iter().map(|&it| it as usize).sum());
        let leading = match self.layout {
            BATCH_MAJOR => &[batch, steps][..],
            _ if self.is_packed() => &[rows],
            _ => &[steps, batch],
        };
        let desc = TensorDesc::new(self.dtype, &[leading, features].concat())?;
        Ok(if self.layout == BATCH_MAJOR { desc.permute(&[1, 0, 2, 3][..desc.rank()])? } else { desc })
    }

    /// Checks that these are the outputs for `x`, of so many `features`.
    pub fn follows(&self, x: &Self, features: usize) -> Result {
        require!(self.features == features, "yDesc has vectors of {}; expected {features}", self.features);
        require!(self.dtype == x.dtype, "yDesc is {}, but xDesc is {}", self.dtype, x.dtype);
        require!(self.layout == x.layout, "yDesc has layout {}, but xDesc has {}", self.layout, x.layout);
        require!(self.steps == x.steps && self.lengths == x.lengths, "yDesc has other lengths than xDesc");
        Ok(())
    }
}

lifecycle!(Sequences: cudnnCreateRNNDataDescriptor, cudnnDestroyRNNDataDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDataDescriptor(
    sequences: Owned<Sequences>,
    data_type: c_int,
    layout: c_int,
    steps: c_int,
    batch: c_int,
    features: c_int,
    lengths: Ints,
    padding: Scalar,
) -> Status {
    guard(|| {
        let (dtype, layout) = (dtype("dataType", data_type)?, variant("layout", layout, 3)?);
        require!(NOT_SUPPORTED: dtype.is_float(), "dataType is {dtype}; expected float, double, half or bfloat16");
        let (most, features) = (at_least("maxSeqLength", steps, 1)?, at_least("vectorSize", features, 1)?);
        let lengths = lengths.get("seqLengthArray", at_least("batchSize", batch, 1)?)?;
        for (example, &length) in lengths.iter().enumerate() {
            require!((0..=steps).contains(&length), "seqLengthArray[{example}] is {length}; expected 0 to {steps}");
            let before = lengths[example.saturating_sub(1)];
            let is_in_order = layout != PACKED || length <= before;
            require!(
                is_in_order,
                "seqLengthArray[{example}] is {length} after {before}, but packed ones must not rise"
            );
        }
        let padding = if padding.is_null() { 0.0 } else { padding.value("paddingFill", dtype)? };
        sequences.set(Sequences(Some(Batch { dtype, layout, steps: most, lengths: lengths.into(), features, padding })))
    })
}

/// The lengths and the padding may be null.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNDataDescriptor(
    sequences: In<Sequences>,
    data_type: Out<c_int>,
    layout: Out<c_int>,
    steps: Out<c_int>,
    batch: Out<c_int>,
    features: Out<c_int>,
    room: c_int,
    lengths: Out<c_int>,
    padding: Out<u8>,
) -> Status {
    guard(|| {
        let held = sequences.batch("the RNN data descriptor")?;
        let (count, wants_lengths) = (held.lengths.len(), !lengths.is_null() && room != 0);
        at_least("arrayLengthRequested", room, if wants_lengths { count } else { 0 })?;
        let stored: Result = store!(
            data_type = type_code(held.dtype),
            layout = held.layout,
            steps = held.steps as c_int,
            batch = count as c_int,
            features = held.features as c_int
        );
        stored?;
        if wants_lengths {
            lengths.write(held.lengths.iter().copied());
        }
        match held.dtype {
            _ if padding.is_null() => {}
            DType::F64 => padding.write(held.padding.to_ne_bytes()),
            DType::F16 => padding.write(f16::from_f64(held.padding).to_ne_bytes()),
            DType::BF16 => padding.write(bf16::from_f64(held.padding).to_ne_bytes()),
            _ => padding.write((held.padding as f32).to_ne_bytes()),
        }
        Ok(())
    })
}
