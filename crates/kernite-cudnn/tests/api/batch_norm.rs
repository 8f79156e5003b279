//! The Ex forms of batch norm, against its formulas.

use crate::client::*;

const EPSILON: f64 = 1e-3;
const SPATIAL: i32 = 1;
const COUNT: usize = 6;
const SCALE: [f32; 1] = [1.5];
const BIAS: [f32; 1] = [0.25];

/// One channel of six values: y, dx, dz, and the gradients of the scale and the bias.
fn formulas(x: &[f32], z: &[f32], dy: &[f32], has_relu: bool) -> [Vec<f32>; 4] {
    let each = |value: &dyn Fn(usize) -> f32| Vec::from_iter((0..COUNT).map(value));
    let sum = |value: &dyn Fn(usize) -> f32| (0..COUNT).map(value).sum::<f32>();
    let mean = sum(&|i| x[i]) / COUNT as f32;
    let inverse = (sum(&|i| (x[i] - mean).powi(2)) / COUNT as f32 + EPSILON as f32).sqrt().recip();
    let unit = each(&|i| (x[i] - mean) * inverse);
    let y = each(&|i| (unit[i] * SCALE[0] + BIAS[0] + z[i]).max(if has_relu { 0.0 } else { f32::MIN }));
    let dz = each(&|i| if has_relu && y[i] == 0.0 { 0.0 } else { dy[i] });
    let (dscale, dbias) = (sum(&|i| dz[i] * unit[i]), sum(&|i| dz[i]));
    let dx = each(&|i| SCALE[0] * inverse * (dz[i] - (dbias + unit[i] * dscale) / COUNT as f32));
    [y, dx, dz, vec![dscale, dbias]]
}

#[test]
fn the_ex_calls_fuse_a_residual_and_an_activation() {
    on_each_device(|handle| {
        let (big, small, relu) = (tensor(&[2, 1, 1, 3]), tensor(&[1, 1, 1, 1]), activation(RELU, 0.0));
        let (x, dy) = (values(1, COUNT), values(2, COUNT));
        for ops in 0..3 {
            let z = if ops == 2 { values(3, COUNT) } else { vec![0.0; COUNT] };
            let right = formulas(&x, &z, &dy, ops > 0);
            // As PyTorch does, leave out what the fused operations do not use.
            let (z_desc, act) = (if ops == 2 { big } else { NULL }, if ops > 0 { relu } else { NULL });
            let sizes = [
                ask!(GetBatchNormalizationForwardTrainingExWorkspaceSize(
                    handle, SPATIAL, ops, big, z_desc, big, small, act
                ) -> usize),
                ask!(GetBatchNormalizationBackwardExWorkspaceSize(
                    handle, SPATIAL, ops, big, z_desc, big, z_desc, big, small, act
                ) -> usize),
            ];
            assert_eq!(
                ask!(GetBatchNormalizationTrainingExReserveSpaceSize(handle, SPATIAL, ops, act, big) -> usize),
                0
            );
            let mut space = vec![0u8; sizes[0].max(sizes[1])];
            let ([mut y, mut dx, mut dz], [mut saved, mut gradients]) = ([[f32::NAN; COUNT]; 3], [[f32::NAN; 2]; 2]);
            let (x, dy, space, mean, inverse) =
                (x.as_ptr(), dy.as_ptr(), space.as_mut_ptr(), &raw mut saved[0], &raw mut saved[1]);
            #[rustfmt::skip]
            call!(BatchNormalizationForwardTrainingEx(
                handle, SPATIAL, ops, ONE, ZERO, big, x, z_desc, z.as_ptr(), big, &raw mut y, small, &SCALE, &BIAS,
                0.1, NULL, NULL, EPSILON, mean, inverse, act, space, sizes[0], NULL, 0usize,
            ));
            #[rustfmt::skip]
            call!(BatchNormalizationBackwardEx(
                handle, SPATIAL, ops, ONE, ZERO, ONE, ZERO, big, x, z_desc, &y, big, dy, z_desc, &raw mut dz, big,
                &raw mut dx, small, &SCALE, &BIAS, &raw mut gradients[0], &raw mut gradients[1], EPSILON, mean, inverse,
                act, space, sizes[1], NULL, 0usize,
            ));
            assert_near(&y, &right[0]);
            assert_near(&dx, &right[1]);
            assert_near(&gradients, &right[3]);
            if ops == 2 {
                assert_near(&dz, &right[2]);
            }
        }
    });
}

#[test]
fn the_backward_pass_finds_statistics_that_were_not_saved() {
    on_each_device(|handle| {
        let (big, small, x, dy) = (tensor(&[2, 1, 1, 3]), tensor(&[1, 1, 1, 1]), values(4, COUNT), values(5, COUNT));
        let (right, mut dx, mut gradients) = (formulas(&x, &[0.0; COUNT], &dy, false), [10.0f32; COUNT], [0.0f32; 2]);
        #[rustfmt::skip]
        call!(BatchNormalizationBackward(
            handle, SPATIAL, ONE, ONE, ONE, ZERO, big, x.as_ptr(), big, dy.as_ptr(), big, &raw mut dx, small, &SCALE,
            &raw mut gradients[0], &raw mut gradients[1], EPSILON, NULL, NULL,
        ));
        assert_near(&dx.map(|sum| sum - 10.0), &right[1]);
        assert_near(&gradients, &right[3]);
    });
}

#[test]
fn an_empty_batch_leaves_the_running_statistics_and_wrong_parameters_are_refused() {
    let (handle, none, mut running) = (open("cpu"), tensor(&[0, 1, 1, 3]), [3.0f32, 4.0]);
    let [mean, variance] = [&raw mut running[0], &raw mut running[1]];
    let train = |small: Opaque, variance: *mut f32| {
        raw!(BatchNormalizationForwardTraining(
            handle, SPATIAL, ONE, ZERO, none, NULL, none, NULL, small, &SCALE, &BIAS, 0.5, mean, variance, EPSILON,
            NULL, NULL,
        ) -> i32)
    };
    assert_eq!(train(tensor(&[1, 1, 1, 1]), variance), 0);
    assert_eq!(train(tensor(&[1, 1, 1, 1]), std::ptr::null_mut()), BAD_PARAM);
    assert_eq!(train(tensor(&[1, 1, 1, 3]), variance), BAD_PARAM);
    assert_eq!(train(typed(DOUBLE, NCHW, &[1, 1, 1, 1]), variance), NOT_SUPPORTED);
    assert_eq!(running, [3.0, 4.0]);
}

#[test]
fn the_normalization_calls_are_batch_norm() {
    on_each_device(|handle| {
        let (big, [small, spread], relu) =
            (tensor(&[2, 1, 1, 3]), [(); 2].map(|()| tensor(&[1, 1])), activation(RELU, 0.0));
        call!(DeriveNormTensorDescriptor(small, spread, big, SPATIAL, 1));
        let [x, dy, z] = [1, 2, 3].map(|seed| values(seed, COUNT));
        let (right, mut sizes) = (formulas(&x, &z, &dy, true), [usize::MAX; 3]);
        call!(GetNormalizationForwardTrainingWorkspaceSize(
            handle,
            SPATIAL,
            2,
            0,
            big,
            big,
            big,
            small,
            relu,
            spread,
            &raw mut sizes[0],
            1
        ));
        call!(GetNormalizationBackwardWorkspaceSize(
            handle,
            SPATIAL,
            2,
            1,
            big,
            big,
            big,
            big,
            big,
            small,
            relu,
            spread,
            &raw mut sizes[1],
            1
        ));
        call!(GetNormalizationTrainingReserveSpaceSize(handle, SPATIAL, 2, 0, relu, big, &raw mut sizes[2], 1));
        let mut space = vec![0u8; sizes.into_iter().max().unwrap()];
        let ([mut y, mut dx, mut dz, mut inferred], [mut saved, mut gradients]) =
            ([[f32::NAN; COUNT]; 4], [[f32::NAN; 2]; 2]);
        let ([x, dy, z], space) = ([&x, &dy, &z].map(|each| each.as_ptr()), space.as_mut_ptr());
        let (mean, inverse) = (&raw mut saved[0], &raw mut saved[1]);
        call!(NormalizationForwardTraining(
            handle, SPATIAL, 2, 0, ONE, ZERO, big, x, small, &SCALE, &BIAS, 0.1f64, spread, NULL, NULL, EPSILON, mean,
            inverse, relu, big, z, big, &raw mut y, space, sizes[0], NULL, 0usize, 1
        ));
        call!(NormalizationBackward(
            handle,
            SPATIAL,
            2,
            0,
            ONE,
            ZERO,
            ONE,
            ZERO,
            big,
            x,
            big,
            &raw const y,
            big,
            dy,
            big,
            &raw mut dz,
            big,
            &raw mut dx,
            small,
            &SCALE,
            &BIAS,
            &raw mut gradients[0],
            &raw mut gradients[1],
            EPSILON,
            spread,
            mean,
            inverse,
            relu,
            space,
            sizes[1],
            NULL,
            0usize,
            1
        ));
        let variance = saved[1].powi(-2) - EPSILON as f32;
        let mut infer = |groups: i32| {
            raw!(NormalizationForwardInference(
                handle, SPATIAL, 2, 0, ONE, ZERO, big, x, small, &SCALE, &BIAS, spread, mean, &variance, big, z, relu,
                big, &raw mut inferred, EPSILON, groups
            ) -> i32)
        };
        assert_eq!([infer(1), infer(2)], [0, NOT_SUPPORTED]);
        [&y[..], &dx, &dz, &gradients].iter().zip(&right).for_each(|(got, right)| assert_near(got, right));
        assert_near(&inferred, &right[0]);
    });
}
