//! Descriptors read back what was set.

use crate::client::*;

/// What a getter stores through `$count` pointers to int, which follow the other arguments.
macro_rules! read {
    ($name:ident($($argument:expr),+; $($index:literal)+)) => {{
        let mut read = [$(-$index - 7),+];
        call!($name($($argument,)+ $(&raw mut read[$index]),+));
        read
    }};
}

#[test]
fn tensors() {
    let desc = typed(HALF, NHWC, &[2, 3, 4, 1, 5]);
    let (mut head, mut sizes, mut strides) = ([0; 2], [-1; 6], [-1; 6]);
    call!(GetTensorNdDescriptor(desc, 8, &raw mut head[0], &raw mut head[1], &raw mut sizes, &raw mut strides));
    assert_eq!((head, sizes, strides), ([HALF, 5], [2, 3, 4, 1, 5, -1], [60, 1, 15, 15, 3, -1]));
    assert_eq!(ask!(GetTensorSizeInBytes(desc) -> usize), 240);

    // An axis of size 1 may have any stride, and a short request is cut.
    call!(SetTensorNdDescriptor(desc, DOUBLE, 3, &[1, 2, 3], &[-9, 4, 1]));
    call!(GetTensorNdDescriptor(desc, 1, &raw mut head[0], &raw mut head[1], &raw mut sizes, &raw mut strides));
    assert_eq!((head, &sizes[..2], &strides[..2]), ([DOUBLE, 3], &[1, 3][..], &[-9, 1][..]));
    assert_eq!(ask!(GetTensorSizeInBytes(desc) -> usize), 56);

    refuse!(NOT_SUPPORTED, "data type is 3", SetTensor4dDescriptor(desc, NCHW, 3, 1, 1, 1, 1));
    refuse!(NOT_SUPPORTED, "VECT_C", SetTensor4dDescriptor(desc, 2, FLOAT, 1, 4, 1, 1));
    refuse!(BAD_PARAM, "stride of axis 1", SetTensorNdDescriptor(desc, FLOAT, 2, &[1, 2], &[1, -1]));
    assert_eq!(ask!(GetTensorSizeInBytes(desc) -> usize), 56);

    call!(SetTensor4dDescriptor(desc, NCHW, HALF, 4, 1 << 10, 1 << 10, 1 << 10));
    assert_eq!(ask!(GetTensorSizeInBytes(desc) -> usize), 1 << 33);
    call!(DestroyTensorDescriptor(desc));
    refuse!(BAD_PARAM, "has not been set", GetTensorSizeInBytes(ask!(CreateTensorDescriptor() -> Opaque), &mut 0usize));
}

#[test]
fn filters() {
    let desc = filter([8, 3, 5, 7]);
    assert_eq!(read!(GetFilter4dDescriptor(desc; 0 1 2 3 4 5)), [FLOAT, NCHW, 8, 3, 5, 7]);
    call!(SetFilterNdDescriptor(desc, DOUBLE, NHWC, 5, &[2, 3, 4, 5, 6]));
    let (mut head, mut sizes) = ([0; 3], [0; 5]);
    call!(GetFilterNdDescriptor(desc, 5, &raw mut head[0], &raw mut head[1], &raw mut head[2], &raw mut sizes));
    assert_eq!((head, sizes), ([DOUBLE, NHWC, 5], [2, 3, 4, 5, 6]));
    assert_eq!(ask!(GetFilterSizeInBytes(desc) -> usize), 720 * 8);

    refuse!(BAD_PARAM, "sizes is null", GetFilterNdDescriptor(desc, 5, &raw mut sizes, &mut 0, &mut 0, NULL));
    assert_eq!(sizes[0], 2);
    call!(DestroyFilterDescriptor(desc));
}

#[test]
fn convolutions() {
    let desc = ask!(CreateConvolutionDescriptor() -> Opaque);
    call!(SetConvolutionGroupCount(desc, 4));
    call!(SetConvolutionMathType(desc, 2));
    call!(SetConvolutionReorderType(desc, 1));
    call!(SetConvolution2dDescriptor(desc, 1, 2, 3, 4, 5, 6, 1, HALF));
    assert_eq!(read!(GetConvolution2dDescriptor(desc; 0 1 2 3 4 5 6 7)), [1, 2, 3, 4, 5, 6, 1, HALF]);
    assert_eq!(ask!(GetConvolutionGroupCount(desc) -> i32), 4);
    assert_eq!(ask!(GetConvolutionMathType(desc) -> i32), 2);
    assert_eq!(ask!(GetConvolutionReorderType(desc) -> i32), 1);

    call!(SetConvolutionNdDescriptor(desc, 3, &[0, 1, 2], &[3, 4, 5], &[6, 7, 8], 0, DOUBLE));
    let (mut axes, mut arrays, mut mode, mut compute_type) = (0, [[-1; 3]; 3], -1, -1);
    let [padding, stride, dilation] = &mut arrays;
    call!(GetConvolutionNdDescriptor(desc, 2, &mut axes, padding, stride, dilation, &mut mode, &mut compute_type));
    assert_eq!((axes, arrays, mode, compute_type), (3, [[0, 1, -1], [3, 4, -1], [6, 7, -1]], 0, DOUBLE));
    call!(DestroyConvolutionDescriptor(desc));
}

#[test]
fn activations_and_lrn() {
    let (desc, mut head, mut reals) = (activation(4, 1.5), [0; 2], [0.0f64; 3]);
    call!(SetActivationDescriptorSwishBeta(desc, 0.25));
    call!(GetActivationDescriptor(desc, &raw mut head[0], &raw mut head[1], &raw mut reals[0]));
    assert_eq!((head, reals[0], ask!(GetActivationDescriptorSwishBeta(desc) -> f64)), ([4, 0], 1.5, 0.25));
    call!(DestroyActivationDescriptor(desc));

    let desc = ask!(CreateLRNDescriptor() -> Opaque);
    call!(SetLRNDescriptor(desc, 31, 0.5, 0.75, 2.0));
    call!(GetLRNDescriptor(desc, &raw mut head[0], &raw mut reals[0], NULL, &raw mut reals[2]));
    assert_eq!((head[0], reals), (31, [0.5, 0.0, 2.0]));
    call!(DestroyLRNDescriptor(desc));
}

#[test]
fn tensor_operations_and_reductions() {
    let desc = ask!(CreateOpTensorDescriptor() -> Opaque);
    call!(SetOpTensorDescriptor(desc, 5, DOUBLE, 0));
    assert_eq!(read!(GetOpTensorDescriptor(desc; 0 1 2)), [5, DOUBLE, 0]);
    call!(DestroyOpTensorDescriptor(desc));

    let desc = ask!(CreateReduceTensorDescriptor() -> Opaque);
    call!(SetReduceTensorDescriptor(desc, 8, HALF, 1, 0, 3));
    assert_eq!(read!(GetReduceTensorDescriptor(desc; 0 1 2 3 4)), [8, HALF, 1, 0, 3]);
    call!(DestroyReduceTensorDescriptor(desc));
}

#[test]
fn batch_norm_parameters_are_derived() {
    let (derived, x) = (ask!(CreateTensorDescriptor() -> Opaque), typed(HALF, NHWC, &[2, 3, 4, 5]));
    for (mode, right) in [(0, [FLOAT, 1, 3, 4, 5, 60, 20, 5, 1]), (2, [FLOAT, 1, 3, 1, 1, 3, 1, 1, 1])] {
        call!(DeriveBNTensorDescriptor(derived, x, mode));
        assert_eq!(read!(GetTensor4dDescriptor(derived; 0 1 2 3 4 5 6 7 8)), right);
    }
}
