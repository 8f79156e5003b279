//! The convolution descriptor.

use std::ffi::c_int;

use kernite::TensorDesc;
use kernite::op::Conv;

use crate::ffi::{In, Ints, Out, Owned, PerAxis, at_least, flag, lifecycle, store, variant};
use crate::shape::{Shape, dtype, store_four, store_sizes};
use crate::status::{Result, Status, guard, require};

const FMA_MATH: c_int = 3;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Convolution {
    padding: PerAxis,
    stride: PerAxis,
    dilation: PerAxis,
    is_correlation: bool,
    /// Only read back: sums are kept in f32, or in f64 for f64 data.
    compute_type: c_int,
    groups: c_int,
    pub math: c_int,
    /// Only read back: it concerns vectorised int8 filters.
    reorder: c_int,
}

impl Default for Convolution {
    fn default() -> Self {
        let [padding, stride, dilation] = [PerAxis::default(); 3];
        Self { padding, stride, dilation, is_correlation: false, compute_type: 0, groups: 1, math: 0, reorder: 0 }
    }
}

impl Convolution {
    /// Along the last two axes, which Winograd's method transforms.
    pub fn is_strided(&self) -> bool {
        self.stride.as_ref().iter().rev().take(2).any(|&stride| stride > 1)
    }

    pub fn operation(&self) -> Conv {
        let conv = Conv::new().padding(self.padding).stride(self.stride).dilation(self.dilation);
        conv.groups(self.groups as usize).flip_filter(!self.is_correlation).allow_tf32(self.math != FMA_MATH)
    }
}

impl Owned<Convolution> {
    /// The group count and the math type stay as they were.
    fn set_geometry(self, [padding, stride, dilation]: [&[c_int]; 3], mode: c_int, compute_type: c_int) -> Result {
        let (padding, stride) = (PerAxis::new("the padding", padding, 0)?, PerAxis::new("the stride", stride, 1)?);
        let (dilation, is_correlation) = (PerAxis::new("the dilation", dilation, 1)?, flag("the mode", mode)?);
        dtype("the compute type", compute_type)?;
        self.change(|old| *old = Convolution { padding, stride, dilation, is_correlation, compute_type, ..*old })
    }
}

impl In<Convolution> {
    fn held(&self) -> Result<&Convolution> {
        self.get("the convolution descriptor")
    }

    pub fn settings(&self) -> Result<Convolution> {
        require!(self.held()?.stride.len() > 0, "the convolution descriptor has not been set");
        self.held().copied()
    }

    fn output(&self, x: &In<Shape>, w: &In<Shape>) -> Result<TensorDesc> {
        let (x, w) = (x.desc("x")?, w.desc("w")?);
        // Sizes do not depend on types, and clients ask before they convert.
        Ok(*self.settings()?.operation().forward(x, &w.with_dtype(x.dtype()))?.output())
    }
}

lifecycle!(Convolution: cudnnCreateConvolutionDescriptor, cudnnDestroyConvolutionDescriptor);

#[unsafe(no_mangle)]
extern "C" fn cudnnSetConvolution2dDescriptor(
    conv: Owned<Convolution>,
    pad_h: c_int,
    pad_w: c_int,
    stride_h: c_int,
    stride_w: c_int,
    dilation_h: c_int,
    dilation_w: c_int,
    mode: c_int,
    compute_type: c_int,
) -> Status {
    guard(|| conv.set_geometry([&[pad_h, pad_w], &[stride_h, stride_w], &[dilation_h, dilation_w]], mode, compute_type))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetConvolutionNdDescriptor(
    conv: Owned<Convolution>,
    axes: c_int,
    padding: Ints,
    stride: Ints,
    dilation: Ints,
    mode: c_int,
    compute_type: c_int,
) -> Status {
    guard(|| {
        let axes = PerAxis::count("the number of axes", axes)?;
        let (padding, stride) = (padding.get("the padding", axes)?, stride.get("the stride", axes)?);
        conv.set_geometry([padding, stride, dilation.get("the dilation", axes)?], mode, compute_type)
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolution2dDescriptor(
    conv: In<Convolution>,
    pad_h: Out<c_int>,
    pad_w: Out<c_int>,
    stride_h: Out<c_int>,
    stride_w: Out<c_int>,
    dilation_h: Out<c_int>,
    dilation_w: Out<c_int>,
    mode: Out<c_int>,
    compute_type: Out<c_int>,
) -> Status {
    guard(|| {
        let held = conv.settings()?;
        require!(held.stride.len() == 2, "the convolution has {} axes; expected 2", held.stride.len());
        store!(
            pad_h = held.padding.int(0),
            pad_w = held.padding.int(1),
            stride_h = held.stride.int(0),
            stride_w = held.stride.int(1),
            dilation_h = held.dilation.int(0),
            dilation_w = held.dilation.int(1),
            mode = held.is_correlation.into(),
            compute_type = held.compute_type
        )
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolutionNdDescriptor(
    conv: In<Convolution>,
    requested: c_int,
    axes: Out<c_int>,
    padding: Out<c_int>,
    stride: Out<c_int>,
    dilation: Out<c_int>,
    mode: Out<c_int>,
    compute_type: Out<c_int>,
) -> Status {
    guard(|| {
        let (held, most) = (conv.settings()?, at_least("the number of axes requested", requested, 0)?);
        store!(axes = held.stride.len() as c_int, mode = held.is_correlation.into(), compute_type = held.compute_type;
            [padding] = held.padding.first(most), [stride] = held.stride.first(most),
            [dilation] = held.dilation.first(most))
    })
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetConvolutionGroupCount(conv: Owned<Convolution>, groups: c_int) -> Status {
    guard(|| at_least("the group count", groups, 1).and_then(|_| conv.change(|old| old.groups = groups)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolutionGroupCount(conv: In<Convolution>, groups: Out<c_int>) -> Status {
    guard(|| store!(groups = conv.held()?.groups))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetConvolutionMathType(conv: Owned<Convolution>, math: c_int) -> Status {
    guard(|| variant("the math type", math, 4).and_then(|_| conv.change(|old| old.math = math)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolutionMathType(conv: In<Convolution>, math: Out<c_int>) -> Status {
    guard(|| store!(math = conv.held()?.math))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnSetConvolutionReorderType(conv: Owned<Convolution>, reorder: c_int) -> Status {
    guard(|| variant("the reorder type", reorder, 2).and_then(|_| conv.change(|old| old.reorder = reorder)))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolutionReorderType(conv: In<Convolution>, reorder: Out<c_int>) -> Status {
    guard(|| store!(reorder = conv.held()?.reorder))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolution2dForwardOutputDim(
    conv: In<Convolution>,
    x: In<Shape>,
    filter: In<Shape>,
    n: Out<c_int>,
    c: Out<c_int>,
    h: Out<c_int>,
    w: Out<c_int>,
) -> Status {
    guard(|| store_four(conv.output(&x, &filter)?.sizes(), [n, c, h, w]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetConvolutionNdForwardOutputDim(
    conv: In<Convolution>,
    x: In<Shape>,
    w: In<Shape>,
    axes: c_int,
    sizes: Out<c_int>,
) -> Status {
    guard(|| store_sizes(conv.output(&x, &w)?.sizes(), axes, sizes))
}
