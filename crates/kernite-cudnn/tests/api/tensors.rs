//! Element-wise calls and reductions.

use crate::client::*;

#[test]
fn a_transform_converts_types_and_leaves_the_gaps() {
    on_each_device(|handle| {
        let (gapped, mut y) = (ask!(CreateTensorDescriptor() -> Opaque), [9.0f32; 5]);
        call!(SetTensorNdDescriptor(gapped, FLOAT, 2, &[2, 2], &[1, 3]));
        call!(TransformTensor(handle, &2.0f32, typed(6, NCHW, &[2, 2]), &[1u8, 2, 3, 4], ZERO, gapped, &raw mut y));
        assert_eq!(y, [2.0, 6.0, 9.0, 4.0, 8.0]);
    });
}

#[test]
fn a_bias_with_fewer_axes_aligns_at_the_start() {
    let (handle, mut c) = (open("cpu"), [1.0f32; 4]);
    call!(AddTensor(handle, ONE, tensor(&[1, 2, 1, 1]), &[10.0f32, 20.0], ONE, tensor(&[1, 2, 1, 1, 2]), &raw mut c));
    assert_eq!(c, [11.0, 11.0, 21.0, 21.0]);
}

#[test]
fn a_set_value_has_the_type_of_the_tensor() {
    let (handle, mut halves, mut ints) = (open("cpu"), [0u16; 2], [0i32; 2]);
    call!(SetTensor(handle, typed(HALF, NCHW, &[1, 2]), &raw mut halves, &0xc100u16));
    call!(SetTensor(handle, typed(4, NCHW, &[1, 2]), &raw mut ints, &-123_456_789));
    assert_eq!((halves, ints), ([0xc100; 2], [-123_456_789; 2]));
}

#[test]
fn op_tensor_has_functions_of_one_tensor_and_the_nan_option() {
    let (handle, desc, row) = (open("cpu"), ask!(CreateOpTensorDescriptor() -> Opaque), tensor(&[1, 2]));
    let apply = |operation: i32, b: *const f32| {
        let mut c = [100.0f32; 2];
        call!(SetOpTensorDescriptor(desc, operation, FLOAT, 0));
        call!(OpTensor(handle, desc, &4.0f32, row, &[1.0f32, 9.0], ONE, row, b, ONE, row, &raw mut c));
        c
    };
    assert_eq!(apply(4, std::ptr::null()), [102.0, 106.0]);
    assert_eq!(apply(5, std::ptr::null()), [97.0, 65.0]);
    assert_eq!(apply(2, [f32::NAN, 5.0].as_ptr()), [104.0, 105.0]);
}

#[test]
fn a_reduction_gives_indices() {
    on_each_device(|handle| {
        let (desc, a, c) = (ask!(CreateReduceTensorDescriptor() -> Opaque), tensor(&[2, 3]), tensor(&[2, 1]));
        call!(SetReduceTensorDescriptor(desc, 4, FLOAT, 1, 1, 0));
        assert_eq!(ask!(GetReductionIndicesSize(handle, desc, a, c) -> usize), 8);
        let mut space = vec![0u8; ask!(GetReductionWorkspaceSize(handle, desc, a, c) -> usize)];
        let (values, mut indices, mut most) = ([1.0f32, -7.0, 7.0, 2.0, 3.0, 4.0], [-1; 2], [0.0f32; 2]);
        let mut reduce = |room: usize| {
            let (space, size) = (space.as_mut_ptr(), space.len());
            let (indices_out, out) = (&raw mut indices, &raw mut most);
            let status =
                raw!(ReduceTensor(handle, desc, indices_out, room, space, size, ONE, a, &values, ZERO, c, out) -> i32);
            (status, indices, most)
        };
        assert_eq!(reduce(7), (BAD_PARAM, [-1; 2], [0.0; 2]));
        assert_eq!(reduce(8), (0, [1, 2], [7.0, 4.0]));
    });
}

#[test]
fn products_may_pass_over_zeros() {
    let (handle, desc) = (open("cpu"), ask!(CreateReduceTensorDescriptor() -> Opaque));
    let (a, c, mut space) = (tensor(&[1, 3]), tensor(&[1, 1]), [0u8; 4096]);
    let products = [1, 8].map(|operation| {
        call!(SetReduceTensorDescriptor(desc, operation, FLOAT, 1, 0, 0));
        let (values, size) = ([2.0f32, 0.0, -3.0], space.len());
        ask!(ReduceTensor(handle, desc, NULL, 0usize, &raw mut space, size, ONE, a, &values, ZERO, c) -> f32)
    });
    assert_eq!(products, [0.0, -6.0]);
}

#[test]
fn an_output_that_overlaps_itself_or_half_an_input_is_refused() {
    let (handle, square, mut data) = (open("cpu"), tensor(&[2, 2]), [1.0f32, 2.0, 3.0, 4.0]);
    let other = ask!(CreateTensorDescriptor() -> Opaque);
    call!(SetTensorNdDescriptor(other, FLOAT, 2, &[2, 2], &[1, 1]));
    refuse!(BAD_PARAM, "overlaps itself", SetTensor(handle, other, &raw mut data, ONE));
    call!(SetTensorNdDescriptor(other, FLOAT, 2, &[2, 2], &[1, 2]));
    let both = &raw mut data;
    refuse!(BAD_PARAM, "y has the address of x", TransformTensor(handle, ONE, square, both, ZERO, other, both));
    assert_eq!(data, [1.0, 2.0, 3.0, 4.0]);
}
