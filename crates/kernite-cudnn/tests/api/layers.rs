//! Activations, pooling and dropout.

use crate::client::*;

#[test]
fn activations_work_in_place_in_both_passes() {
    let (handle, row, x) = (open("cpu"), tensor(&[1, 4]), [-1.5f32, -0.25, 0.5, 2.0]);
    let slopes: [fn(f32) -> f32; 5] = [
        |x| x.exp() / (1.0 + x.exp()).powi(2),
        |x| f32::from(x > 0.0),
        |x| 1.0 - x.tanh().powi(2),
        |x| f32::from(x > 0.0 && x < 1.25),
        |x| if x > 0.0 { 1.0 } else { 1.25 * x.exp() },
    ];
    for (mode, slope) in (0..).zip(slopes) {
        let (desc, mut data, mut gradient) = (activation(mode, 1.25), x, [1.0f32; 4]);
        let (y, dy) = (&raw mut data, &raw mut gradient);
        call!(ActivationForward(handle, desc, ONE, row, y, ZERO, row, y));
        call!(ActivationBackward(handle, desc, ONE, row, y, row, dy, row, y, ZERO, row, dy));
        assert_near(&gradient, &x.map(slope));
    }
}

#[test]
fn swish_takes_its_beta_relu_drops_nan_and_identity_is_refused() {
    let (handle, one, swish) = (open("cpu"), tensor(&[1, 1]), activation(6, 0.0));
    call!(SetActivationDescriptorSwishBeta(swish, 3f64.ln() / 2.0));
    assert_near(&[ask!(ActivationForward(handle, swish, ONE, one, &2.0f32, ZERO, one) -> f32)], &[1.5]);
    assert_eq!(ask!(ActivationForward(handle, activation(RELU, 0.0), ONE, one, &f32::NAN, ZERO, one) -> f32), 0.0);
    refuse!(BAD_PARAM, "IDENTITY", ActivationForward(handle, activation(5, 0.0), ONE, one, ONE, ZERO, one, &mut 0f32));
}

#[test]
fn the_gradient_of_an_average_needs_no_x_and_no_y() {
    on_each_device(|handle| {
        let (desc, dy, dx) = (pooling(1, 2), tensor(&[1, 1, 1, 2]), tensor(&[1, 1, 1, 4]));
        let gradient = [2.0f32, 6.0];
        let got = ask!(PoolingBackward(handle, desc, ONE, NULL, NULL, dy, &gradient, NULL, NULL, ZERO, dx) -> [f32; 4]);
        assert_eq!(got, [1.0, 1.0, 3.0, 3.0]);
    });
}

#[test]
fn pooling_in_place_is_refused() {
    let (row, mut data) = (tensor(&[1, 1, 1, 2]), [0.0f32; 2]);
    let (handle, both) = (open("cpu"), &raw mut data);
    refuse!(BAD_PARAM, "cannot work in place", PoolingForward(handle, pooling(0, 1), ONE, row, both, ZERO, row, both));
}

#[test]
fn restored_dropout_goes_on_where_it_stopped() {
    on_each_device(|handle| {
        let (x, size) = (tensor(&[4, 8]), ask!(DropoutGetStatesSize(handle) -> usize));
        let [first, second] = [(); 2].map(|()| ask!(CreateDropoutDescriptor() -> Opaque));
        let draw = |desc: Opaque| {
            let (mut y, mut mask) = ([1.0f32; 32], [0u8; 32]);
            call!(DropoutForward(handle, desc, x, &raw const y, x, &raw mut y, &raw mut mask, 32usize));
            y
        };
        let mut states = vec![0u8; size];
        refuse!(BAD_PARAM, "states", SetDropoutDescriptor(first, handle, 0.5f32, states.as_mut_ptr(), 8usize, 7u64));
        call!(SetDropoutDescriptor(first, handle, 0.5f32, states.as_mut_ptr(), size, 7u64));
        let (earlier, mut saved) = (draw(first), states.clone());
        call!(RestoreDropoutDescriptor(second, handle, 0.5f32, saved.as_mut_ptr(), size, 7u64));
        let next = draw(first);
        assert!(next == draw(second) && next != earlier && next.contains(&0.0) && next.contains(&2.0));

        let (mut probability, mut place) = (0.0f32, NULL);
        let seed = ask!(GetDropoutDescriptor(second, handle, &mut probability, &mut place) -> u64);
        assert_eq!((probability, place, seed), (0.5, saved.as_ptr().addr(), 7));
        call!(DestroyDropoutDescriptor(second));
    });
}

#[test]
fn a_spatial_transformer_samples_at_an_affine_grid() {
    on_each_device(|handle| {
        let (transformer, image, row) =
            (ask!(CreateSpatialTransformerDescriptor() -> Opaque), tensor(&[1, 1, 2, 3]), tensor(&[1, 1, 1, 2]));
        let ([mut grid, mut dgrid], [mut dx, mut dtheta], mut y) = ([[f32::NAN; 4]; 2], [[f32::NAN; 6]; 2], [1f32; 2]);
        let (theta, x, dy) = ([0.5f32, 0.0, 0.0, 0.0, 0.0, 0.5], [0f32, 2.0, 6.0, 4.0, 6.0, 10.0], [1f32, 2.0]);
        refuse!(BAD_PARAM, "not been set", SpatialTfGridGeneratorForward(handle, transformer, &theta, &raw mut grid));
        refuse!(NOT_SUPPORTED, "expected 4", SetSpatialTransformerNdDescriptor(transformer, 0, FLOAT, 5, &[1; 5]));
        call!(SetSpatialTransformerNdDescriptor(transformer, 0, FLOAT, 4, &[1, 1, 1, 2]));
        call!(SpatialTfGridGeneratorForward(handle, transformer, &theta, &raw mut grid));
        // That is columns 0.5 and 1.5 of row 0.75.
        assert_near(&grid, &[-0.5, 0.5, 0.5, 0.5]);
        call!(SpatialTfSamplerForward(handle, transformer, &2f32, image, &x, &raw const grid, ONE, row, &raw mut y));
        assert_near(&y, &[9.0, 15.0]);
        call!(SpatialTfSamplerBackward(
            handle,
            transformer,
            ONE,
            image,
            &x,
            ZERO,
            image,
            &raw mut dx,
            ONE,
            row,
            &dy,
            &raw const grid,
            ZERO,
            &raw mut dgrid
        ));
        assert_near(&dx, &[0.125, 0.375, 0.25, 0.375, 1.125, 0.75]);
        assert_near(&dgrid, &[2.0, 2.0, 8.0, 4.0]);
        call!(SpatialTfGridGeneratorBackward(handle, transformer, &raw const dgrid, &raw mut dtheta));
        assert_near(&[dtheta[0], dtheta[2], dtheta[3], dtheta[5]], &[6.0, 10.0, 2.0, 6.0]);
        call!(DestroySpatialTransformerDescriptor(transformer));
    });
}
