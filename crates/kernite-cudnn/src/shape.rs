//! Tensor and filter descriptors, which differ only in how they are set and read.

use std::ffi::c_int;

use kernite::{DType, TensorDesc};

use crate::ffi::{Data, In, Ints, Out, Owned, at_least, ints, lifecycle, store, variant};
use crate::operands::Operand;
use crate::status::{Result, Status, failure, guard, require};

const MAX_RANK: usize = 8;
const NCHW: c_int = 0;
const NHWC: c_int = 1;

/// The number of values of `cudnnDataType_t`, and those that Kernite has.
const TYPE_CODES: c_int = 24;
const TYPES: [(c_int, DType); 7] = [
    (0, DType::F32),
    (1, DType::F64),
    (2, DType::F16),
    (4, DType::I32),
    (6, DType::U8),
    (9, DType::BF16),
    (10, DType::I64),
];

pub fn dtype(name: &str, code: c_int) -> Result<DType> {
    variant(name, code, TYPE_CODES)?;
    let found = TYPES.iter().find(|&&(known, _)| known == code).map(|&(_, dtype)| dtype);
    found.ok_or_else(|| {
        failure!(NOT_SUPPORTED, "{name} is {code}; expected float, double, half, bfloat16, uint8, int32 or int64")
    })
}

pub fn type_code(dtype: DType) -> c_int {
    TYPES.iter().find(|&&(_, known)| known == dtype).map_or(0, |&(code, _)| code)
}

#[derive(Clone, Copy, Default)]
pub struct Shape {
    desc: Option<TensorDesc>,
    /// As they were given, since `desc` forgets those of axes of size 1.
    strides: [i64; MAX_RANK],
    format: c_int,
}

impl Shape {
    fn strided(data_type: c_int, given_sizes: &[c_int], given_strides: &[i64]) -> Result<Self> {
        let (rank, mut shape) = (given_sizes.len(), Self::default());
        let (mut sizes, mut strides) = ([0; MAX_RANK], [0; MAX_RANK]);
        for (axis, (&size, &stride)) in given_sizes.iter().zip(given_strides).enumerate() {
            require!(size >= 0, "the size of axis {axis} is {size}; expected 0 or more");
            require!(stride >= 0 || size <= 1, "the stride of axis {axis} is {stride}; expected 0 or more");
            (sizes[axis], strides[axis], shape.strides[axis]) = (size as usize, stride.max(0) as usize, stride);
        }
        shape.desc = Some(TensorDesc::strided(dtype("the data type", data_type)?, &sizes[..rank], &strides[..rank])?);
        Ok(shape)
    }

    fn with_strides(data_type: c_int, sizes: &[c_int], given: &[c_int]) -> Result<Self> {
        let strides: [i64; MAX_RANK] = std::array::from_fn(|axis| given.get(axis).map_or(0, |&stride| stride.into()));
        Self::strided(data_type, sizes, &strides)
    }

    fn packed(data_type: c_int, format: c_int, sizes: &[c_int]) -> Result<Self> {
        require!(NOT_SUPPORTED: variant("format", format, 3)? <= NHWC, "format is NCHW_VECT_C; expected NCHW or NHWC");
        let inner_channels = (format == NHWC).then_some(1);
        let others = (0..sizes.len()).rev().filter(|&axis| Some(axis) != inner_channels);
        let (mut strides, mut stride) = ([0; MAX_RANK], 1i64);
        for axis in inner_channels.into_iter().chain(others) {
            strides[axis] = stride;
            stride = stride.saturating_mul(sizes[axis].max(1).into());
        }
        Ok(Self { format, ..Self::strided(data_type, sizes, &strides)? })
    }

    /// The descriptor of a contiguous tensor.
    pub fn contiguous(desc: &TensorDesc) -> Result<Self> {
        Self::packed(type_code(desc.dtype()), NCHW, &ints("the shape", desc.sizes())?)
    }
}

fn rank(given: c_int) -> Result<usize> {
    require!(NOT_SUPPORTED: given <= MAX_RANK as c_int, "the number of axes is {given}; the limit is {MAX_RANK}");
    at_least("the number of axes", given, 2)
}

impl In<Shape> {
    pub fn desc(&self, name: &str) -> Result<&TensorDesc> {
        let shape = self.optional().ok_or_else(|| failure!(BAD_PARAM, "the descriptor of {name} is null"))?;
        shape.desc.as_ref().ok_or_else(|| failure!(BAD_PARAM, "the descriptor of {name} has not been set"))
    }

    /// The tensor that this describes, at `data`.
    pub fn at(&self, name: &'static str, data: Data) -> Result<Operand> {
        Operand::new(name, self.desc(name)?, data)
    }

    /// Checks a tensor that cuDNN reads and Kernite does not, if the caller describes it.
    pub fn resembles(&self, name: &str, like: &Operand) -> Result {
        self.optional().map_or(Ok(()), |_| same_shape(name, self.desc(name)?, &like.desc))
    }

    fn contents(&self) -> Result<Contents> {
        let (desc, shape) = (self.desc("the tensor")?, self.get("the descriptor")?);
        let sizes = ints("the shape", desc.sizes())?;
        Ok(Contents { data_type: type_code(desc.dtype()), format: shape.format, sizes })
    }

    fn strides(&self, rank: usize) -> Result<Vec<c_int>> {
        let strides = &self.get("the descriptor")?.strides[..rank];
        let narrowed: Option<_> = strides.iter().map(|&stride| c_int::try_from(stride).ok()).collect();
        narrowed.ok_or_else(|| failure!(NOT_SUPPORTED, "the strides are {strides:?}, which an int cannot hold"))
    }
}

struct Contents {
    data_type: c_int,
    format: c_int,
    sizes: Vec<c_int>,
}

pub fn same_sizes(name: &str, desc: &TensorDesc, sizes: &[usize]) -> Result {
    require!(desc.sizes() == sizes, "{name} has sizes {:?}; expected {sizes:?}", desc.sizes());
    Ok(())
}

pub fn same_type(name: &str, desc: &TensorDesc, dtype: DType) -> Result {
    require!(NOT_SUPPORTED: desc.dtype() == dtype, "{name} is {}; expected {dtype}", desc.dtype());
    Ok(())
}

pub fn same_shape(name: &str, desc: &TensorDesc, like: &TensorDesc) -> Result {
    same_sizes(name, desc, like.sizes())?;
    same_type(name, desc, like.dtype())
}

/// `desc` with `rank` axes. cuDNN aligns axes at the start, so trailing ones of size 1 come and go.
pub fn with_rank(desc: &TensorDesc, rank: usize) -> Result<TensorDesc> {
    let mut sizes = desc.sizes().to_vec();
    sizes.resize(rank, 1);
    Ok(desc.reshape(&sizes)?)
}

/// Answers a query for four sizes.
pub fn store_four(sizes: &[usize], [n, c, h, w]: [Out<c_int>; 4]) -> Result {
    require!(sizes.len() == 4, "the tensor has {} axes; expected 4", sizes.len());
    let sizes = ints("the shape", sizes)?;
    store!(n = sizes[0], c = sizes[1], h = sizes[2], w = sizes[3])
}

/// Answers a query for `rank` sizes.
pub fn store_sizes(values: &[usize], rank: c_int, sizes: Out<c_int>) -> Result {
    require!(rank as usize == values.len(), "the number of axes is {rank}, but the output has {}", values.len());
    let values = ints("the shape", values)?;
    store!(; [sizes] = values)
}

lifecycle!(Shape: cudnnCreateTensorDescriptor, cudnnDestroyTensorDescriptor);
lifecycle!(Shape: cudnnCreateFilterDescriptor, cudnnDestroyFilterDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensor4dDescriptor(
    shape: Owned<Shape>,
    format: c_int,
    data_type: c_int,
    n: c_int,
    c: c_int,
    h: c_int,
    w: c_int,
) -> Status {
    guard(|| shape.set(Shape::packed(data_type, format, &[n, c, h, w])?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetFilter4dDescriptor(
    shape: Owned<Shape>,
    data_type: c_int,
    format: c_int,
    k: c_int,
    c: c_int,
    h: c_int,
    w: c_int,
) -> Status {
    guard(|| shape.set(Shape::packed(data_type, format, &[k, c, h, w])?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensor4dDescriptorEx(
    shape: Owned<Shape>,
    data_type: c_int,
    n: c_int,
    c: c_int,
    h: c_int,
    w: c_int,
    n_stride: c_int,
    c_stride: c_int,
    h_stride: c_int,
    w_stride: c_int,
) -> Status {
    guard(|| shape.set(Shape::with_strides(data_type, &[n, c, h, w], &[n_stride, c_stride, h_stride, w_stride])?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensorNdDescriptor(
    shape: Owned<Shape>,
    data_type: c_int,
    axes: c_int,
    sizes: Ints,
    strides: Ints,
) -> Status {
    guard(|| {
        let rank = rank(axes)?;
        shape.set(Shape::with_strides(data_type, sizes.get("sizes", rank)?, strides.get("strides", rank)?)?)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetTensorNdDescriptorEx(
    shape: Owned<Shape>,
    format: c_int,
    data_type: c_int,
    axes: c_int,
    sizes: Ints,
) -> Status {
    guard(|| shape.set(Shape::packed(data_type, format, sizes.get("sizes", rank(axes)?)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetFilterNdDescriptor(
    shape: Owned<Shape>,
    data_type: c_int,
    format: c_int,
    axes: c_int,
    sizes: Ints,
) -> Status {
    guard(|| shape.set(Shape::packed(data_type, format, sizes.get("sizes", rank(axes)?)?)?))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetTensor4dDescriptor(
    shape: In<Shape>,
    data_type: Out<c_int>,
    n: Out<c_int>,
    c: Out<c_int>,
    h: Out<c_int>,
    w: Out<c_int>,
    n_stride: Out<c_int>,
    c_stride: Out<c_int>,
    h_stride: Out<c_int>,
    w_stride: Out<c_int>,
) -> Status {
    guard(|| {
        let (Contents { data_type: code, sizes, .. }, strides) = (shape.contents()?, shape.strides(4)?);
        require!(sizes.len() == 4, "the tensor has {} axes; expected 4", sizes.len());
        store!(
            data_type = code,
            n = sizes[0],
            c = sizes[1],
            h = sizes[2],
            w = sizes[3],
            n_stride = strides[0],
            c_stride = strides[1],
            h_stride = strides[2],
            w_stride = strides[3]
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetFilter4dDescriptor(
    shape: In<Shape>,
    data_type: Out<c_int>,
    format: Out<c_int>,
    k: Out<c_int>,
    c: Out<c_int>,
    h: Out<c_int>,
    w: Out<c_int>,
) -> Status {
    guard(|| {
        let Contents { data_type: code, format: layout, sizes } = shape.contents()?;
        require!(sizes.len() == 4, "the filter has {} axes; expected 4", sizes.len());
        store!(data_type = code, format = layout, k = sizes[0], c = sizes[1], h = sizes[2], w = sizes[3])
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetTensorNdDescriptor(
    shape: In<Shape>,
    requested: c_int,
    data_type: Out<c_int>,
    axes: Out<c_int>,
    sizes: Out<c_int>,
    strides: Out<c_int>,
) -> Status {
    guard(|| {
        let held = shape.contents()?;
        let count = at_least("the number of axes requested", requested, 0)?.min(held.sizes.len());
        let steps = shape.strides(count)?;
        store!(data_type = held.data_type, axes = held.sizes.len() as c_int;
            [sizes] = held.sizes.into_iter().take(count), [strides] = steps)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetFilterNdDescriptor(
    shape: In<Shape>,
    requested: c_int,
    data_type: Out<c_int>,
    format: Out<c_int>,
    axes: Out<c_int>,
    sizes: Out<c_int>,
) -> Status {
    guard(|| {
        let (held, count) = (shape.contents()?, at_least("the number of axes requested", requested, 0)?);
        store!(data_type = held.data_type, format = held.format, axes = held.sizes.len() as c_int;
            [sizes] = held.sizes.into_iter().take(count))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetTensorSizeInBytes(shape: In<Shape>, size: Out<usize>) -> Status {
    guard(|| store!(size = shape.desc("the tensor")?.span_bytes()))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetFilterSizeInBytes(shape: In<Shape>, size: Out<usize>) -> Status {
    guard(|| store!(size = shape.desc("the filter")?.span_bytes()))
}
