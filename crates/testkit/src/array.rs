//! Row-major arrays of f64, which is all that the reference computes on.

use kernite::{DType, bf16, f16};

/// A row-major array.
#[derive(Clone, Debug, PartialEq)]
pub struct Array {
    /// The size of each axis.
    pub sizes: Vec<usize>,
    /// The elements.
    pub values: Vec<f64>,
}

impl Array {
    /// An array of one value.
    pub fn filled(sizes: &[usize], value: f64) -> Self {
        Self { sizes: sizes.into(), values: vec![value; sizes.iter().product()] }
    }

    /// `element` of each index, in row-major order.
    pub fn from_fn(sizes: &[usize], mut element: impl FnMut(&[usize]) -> f64) -> Self {
        let (mut index, mut array) = (vec![0; sizes.len()], Self::filled(sizes, 0.0));
        for value in &mut array.values {
            *value = element(&index);
            advance(&mut index, sizes);
        }
        array
    }

    /// The element at `index`, with NumPy's broadcasting.
    pub fn at(&self, index: &[usize]) -> f64 {
        self.values[self.position(index)]
    }

    /// As [`at`](Self::at), to change.
    pub fn at_mut(&mut self, index: &[usize]) -> &mut f64 {
        let position = self.position(index);
        &mut self.values[position]
    }

    /// Where [`at`](Self::at) finds its element.
    pub fn position(&self, index: &[usize]) -> usize {
        let axes = self.sizes.iter().zip(&index[index.len() - self.sizes.len()..]);
        axes.fold(0, |position, (&size, &at)| position * size + if size == 1 { 0 } else { at })
    }

    /// `function` of each element.
    #[must_use]
    pub fn map(&self, mut function: impl FnMut(f64) -> f64) -> Self {
        Self { sizes: self.sizes.clone(), values: self.values.iter().map(|&value| function(value)).collect() }
    }

    /// `function` of each element and its counterpart in `other`, which broadcasts to this array.
    #[must_use]
    pub fn zip(&self, other: &Self, function: impl Fn(f64, f64) -> f64) -> Self {
        if self.sizes != other.sizes {
            return self.zip(&other.broadcast(&self.sizes), function);
        }
        let values = self.values.iter().zip(&other.values).map(|(&a, &b)| function(a, b)).collect();
        Self { sizes: self.sizes.clone(), values }
    }

    /// This array repeated to fill `sizes`.
    #[must_use]
    pub fn broadcast(&self, sizes: &[usize]) -> Self {
        Self::from_fn(sizes, |index| self.at(index))
    }

    /// The same elements under other sizes.
    #[must_use]
    pub fn reshaped(&self, sizes: &[usize]) -> Self {
        assert_eq!(self.values.len(), sizes.iter().product::<usize>());
        Self { sizes: sizes.into(), values: self.values.clone() }
    }

    /// Folds the axes where `sizes` has 1, in row-major order.
    #[must_use]
    pub fn fold(&self, sizes: &[usize], start: f64, function: impl Fn(f64, f64) -> f64) -> Self {
        let (mut folded, mut index) = (Self::filled(sizes, start), vec![0; sizes.len()]);
        for &value in &self.values {
            let slot = folded.at_mut(&index);
            *slot = function(*slot, value);
            advance(&mut index, &self.sizes);
        }
        folded
    }

    /// Sums the axes where `sizes` has 1.
    #[must_use]
    pub fn sum(&self, sizes: &[usize]) -> Self {
        self.fold(sizes, 0.0, |sum, value| sum + value)
    }

    /// The greatest finite absolute value.
    pub fn magnitude(&self) -> f64 {
        self.values.iter().filter(|value| value.is_finite()).fold(0.0, |most, value| value.abs().max(most))
    }
}

fn advance(index: &mut [usize], sizes: &[usize]) {
    for (at, &size) in index.iter_mut().zip(sizes).rev() {
        *at += 1;
        if *at < size {
            return;
        }
        *at = 0;
    }
}

/// Every index of an array of `sizes`, in row-major order.
pub fn indices(sizes: &[usize]) -> impl Iterator<Item = Vec<usize>> + use<> {
    let (sizes, mut index) = (sizes.to_vec(), vec![0; sizes.len()]);
    (0..sizes.iter().product()).map(move |_: usize| {
        let current = index.clone();
        advance(&mut index, &sizes);
        current
    })
}

/// The nearest value that `dtype` holds.
pub fn rounded(dtype: DType, value: f64) -> f64 {
    let mut bytes = [0; 8];
    encode(dtype, value, &mut bytes[..dtype.size()]);
    decode(dtype, &bytes[..dtype.size()])
}

pub(crate) fn encode(dtype: DType, value: f64, bytes: &mut [u8]) {
    match dtype {
        DType::F64 => bytes.copy_from_slice(&value.to_ne_bytes()),
        DType::F32 => bytes.copy_from_slice(&(value as f32).to_ne_bytes()),
        DType::F16 => bytes.copy_from_slice(&f16::from_f32(value as f32).to_ne_bytes()),
        DType::BF16 => bytes.copy_from_slice(&bf16::from_f32(value as f32).to_ne_bytes()),
        DType::U8 => bytes[0] = value.round_ties_even() as u8,
        DType::I32 => bytes.copy_from_slice(&(value.round_ties_even() as i32).to_ne_bytes()),
        _ => bytes.copy_from_slice(&(value.round_ties_even() as i64).to_ne_bytes()),
    }
}

pub(crate) fn decode(dtype: DType, bytes: &[u8]) -> f64 {
    use bytemuck::pod_read_unaligned as read;
    match dtype {
        DType::F64 => read(bytes),
        DType::F32 => read::<f32>(bytes).into(),
        DType::F16 => f16::from_bits(read(bytes)).into(),
        DType::BF16 => bf16::from_bits(read(bytes)).into(),
        DType::U8 => bytes[0].into(),
        DType::I32 => read::<i32>(bytes).into(),
        _ => read::<i64>(bytes) as f64,
    }
}
