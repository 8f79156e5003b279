//! Faults that the users of other libraries keep meeting.

use kernite::op::{Activation, BatchNorm, Conv, Convert, Fill, Lrn, MatMul, Pool, Reduce, Reduction, Softmax};
use kernite::{DType, ErrorKind, Result, Tensor, TensorDesc, f16};
use testkit::{Accuracy, check, devices, reference};

use super::{Layer, filled, floats, invalid, refused, tensor, values};

#[test]
fn an_empty_batch_gives_no_output_no_gradient_and_no_statistics() -> Result<()> {
    for device in devices() {
        let (x, mut w, conv) =
            (filled(device, &[0, 2, 5, 5], 0.0), filled(device, &[2, 2, 1, 1], f32::NAN), Conv::new());
        let forward = conv.forward(x.desc(), w.desc())?;
        let mut y = Tensor::zeros(device, forward.output())?;
        assert_eq!(y.desc().sizes(), [0, 2, 5, 5]);
        device.plan(&forward)?.run(x.view(), w.view(), y.view_mut())?;
        device.plan(&conv.backward_data(x.desc(), w.desc(), y.desc())?)?.run(x.view(), w.view(), y.view_mut())?;
        device.plan(&Pool::max([1, 1]).forward(x.desc())?)?.run(x.view(), y.view_mut())?;
        device.plan(&conv.backward_filter(x.desc(), y.desc(), w.desc())?)?.run(x.view(), y.view(), w.view_mut())?;
        assert_eq!(values(&w), [0.0; 4]);

        let (ones, [mut mean, mut variance]) =
            (filled(device, &[2], 1.0), [3.0, 4.0].map(|value| filled(device, &[2], value)));
        let training = BatchNorm::new().training(x.desc())?.with_running_statistics().without_saved_statistics();
        let running = (mean.view_mut().blend(0.1, 0.9), variance.view_mut().blend(0.1, 0.9));
        device.plan(&training)?.run(x.view(), ones.view(), ones.view(), None, y.view_mut(), None, Some(running))?;
        assert_eq!([values(&mean), values(&variance)], [[3.0; 2], [4.0; 2]]);

        let (backward, one) = (device.plan(&BatchNorm::new().backward(x.desc(), x.desc())?)?, ones.view());
        let gradients = (mean.view_mut(), variance.view_mut().blend(1.0, 1.0));
        backward.run((x.view(), x.view()), one, (one, one), None, None, y.view_mut(), gradients, None)?;
        assert_eq!([values(&mean), values(&variance)], [[0.0; 2], [4.0; 2]]);
    }
    Ok(())
}

#[test]
fn a_product_of_no_terms_applies_only_beta() -> Result<()> {
    for device in devices() {
        let (a, b) = (filled(device, &[2, 0], 0.0), filled(device, &[0, 3], 0.0));
        let plan = device.plan(&MatMul::new(a.desc(), b.desc())?)?;
        for (old, beta, new) in [(8.0, 0.25, 2.0), (f32::NAN, 0.0, 0.0)] {
            let mut c = filled(device, &[2, 3], old);
            plan.run(a.view(), b.view(), c.view_mut().blend(3.0, beta))?;
            assert_eq!(values(&c), [new; 6]);
        }
    }
    Ok(())
}

#[test]
fn a_batch_may_exceed_65535() {
    const X: [usize; 4] = [70_000, 1, 2, 2];
    let near = Accuracy::of_largest(DType::F32, 1.0);
    macro_rules! unary {
        ($name:literal, $settings:expr, $right:expr) => {
            check($name, 1, |trial| {
                let x = trial.input("x", DType::F32, &X)?;
                let right: testkit::Array = $right(&x.values);
                let y = trial.output("y", DType::F32, &right.sizes)?;
                trial.expect(&y, &right, near);
                let operation = $settings.forward(&x.desc)?.with_output(&y.desc)?;
                trial.run(&operation, |plan, on| plan.run_with(on.launch(), on.read(&x), on.write(&y)));
                Ok(())
            })
        };
    }
    let (lrn, each) = (reference::Lrn { window: 3, alpha: 1.0, beta: 0.75, k: 1.0 }, [X[0], 1, 1, 1]);
    unary!("lrn of a large batch", lrn.operation(), |x| lrn.forward(x));
    unary!("pooling of a large batch", Pool::global_max(), |x| reference::reduce(Reduction::Maximum, x, &each));
    unary!("softmax of a large batch", Softmax::over([2, 3]).log(true), |x| reference::log_softmax(x, &each));
    let layer = crate::layers::Layer {
        conv: reference::Conv::uniform(2, 1, 0),
        x: X.into(),
        w: vec![2, 1, 2, 1],
        is_tf32: false,
    };
    crate::conv::each_pass("a large batch", &layer);
    check("products in a large batch", 1, |trial| crate::matmul::batch_of(trial, [&X[..1]; 2], [2, 1, 2]));
}

#[test]
fn a_window_that_would_start_in_the_padding_is_dropped() -> Result<()> {
    for device in devices() {
        let x = tensor(device, &[1, 1, 5], &[1.0, 2.0, 3.0, 4.0, 5.0]);
        let pool = Pool::max([2]).stride([2]).padding([1]).ceil_mode(true).forward(x.desc())?;
        let mut y = Tensor::zeros(device, pool.output())?;
        device.plan(&pool)?.run(x.view(), y.view_mut())?;
        assert_eq!(values(&y), [1.0, 3.0, 5.0]);
    }
    Ok(())
}

#[test]
fn an_oversized_filter_and_stride_0_are_errors() {
    let (x, w) = (floats(&[1, 1, 4, 4]), floats(&[1, 1, 3, 3]));
    invalid(Conv::new().padding([1, 1]).forward(&x, &floats(&[1, 1, 7, 3])), "spans 7 positions");
    invalid(Conv::new().dilation([1, 2]).forward(&x, &w), "spans 5 positions");
    invalid(Conv::new().stride([1, 0]).forward(&x, &w), "stride is [1, 0]");
    invalid(Pool::max([5, 2]).forward(&x), "the window is 5");
    invalid(Pool::max([2, 2]).stride([0, 1]).forward(&x), "stride is [0, 1]");
}

#[test]
fn a_window_or_a_reach_past_the_limits_is_an_error() -> Result<()> {
    let long = floats(&[1, 1, (1 << 20) + 1]);
    invalid(Conv::new().forward(&long, &long), "1048577 taps; the limit is 1048576");
    let (sparse, w) = (TensorDesc::strided(DType::F32, &[1, 1, 2], &[0, 0, 1 << 40])?, floats(&[1, 1, 1]));
    invalid(Conv::new().stride([1 << 30]).forward(&sparse, &w), "reach across [1073741824] positions");
    Ok(())
}

#[test]
fn many_channels_may_meet_a_sparse_output() -> Result<()> {
    let (x, w) = (floats(&[1, 1 << 36, 1]), floats(&[4, 1 << 35, 1]));
    let y = TensorDesc::strided(DType::F32, &[1, 4, 1], &[0, 1 << 30, 0])?;
    let conv = Conv::new().groups(2).forward(&x, &w)?.with_output(&y)?;
    let candidates = super::cpu().candidates(&conv, &kernite::PlanOptions::new());
    assert!(candidates.iter().any(|candidate| candidate.refusal().is_none()));
    Ok(())
}

#[test]
fn a_stride_may_leave_a_remainder_on_one_axis_only() {
    for pad in [0, 1] {
        let layer = crate::layers::Layer {
            is_tf32: false,
            conv: reference::Conv::uniform(2, 2, pad),
            x: vec![2, 3, 8, 7],
            w: vec![4, 3, 3, 3],
        };
        crate::conv::each_pass(&format!("8x7 at stride 2 with padding {pad}"), &layer);
    }
}

#[test]
fn a_transposed_convolution_undoes_the_sizes_of_a_strided_one() -> Result<()> {
    let (conv, w) = (Conv::new().stride([2, 2]).padding([1, 1]).groups(2), floats(&[4, 3, 3, 3]));
    assert_eq!(conv.transposed(&floats(&[2, 4, 4, 4]), &w, [1, 0])?.output().sizes(), [2, 6, 8, 7]);
    let dilated = Conv::new().dilation([2, 2]).padding([1, 1]).groups(2);
    assert_eq!(dilated.transposed(&floats(&[2, 4, 4, 4]), &w, [1, 0])?.output().sizes(), [2, 6, 7, 6]);
    Ok(())
}

#[test]
fn an_output_may_not_overlap_itself() -> Result<()> {
    let x = floats(&[1, 2, 3, 3]);
    for strides in [[0, 0, 3, 1], [0, 8, 3, 1], [0, 9, 1, 1]] {
        let folded = TensorDesc::strided(DType::F32, x.sizes(), &strides)?;
        invalid(Activation::relu().forward(&x)?.with_output(&folded), "overlaps itself");
        invalid(Conv::new().backward_data(&x, &floats(&[2, 2, 1, 1]), &folded), "dx overlaps itself");
        invalid(Convert::new(&x, &folded), "overlaps itself");
        invalid(Tensor::from_slice(&super::cpu(), &folded, &[0f32; 18]), "overlaps itself");
    }
    Ok(())
}

#[test]
fn a_device_still_works_after_running_out_of_memory() -> Result<()> {
    for device in devices() {
        refused(Tensor::zeros(device, &floats(&[1 << 44])), ErrorKind::OutOfMemory, "bytes");
        let layer = Layer::new(device, 10);
        layer.run(&device.plan(&layer.operation)?);
    }
    Ok(())
}

/// Every image holds 1 but the last, which lies past 2^31 elements and holds -2.
#[test]
#[ignore = "needs 9 GB on each device"]
fn a_tensor_may_have_more_than_2_to_the_31_elements() -> Result<()> {
    const IMAGES: usize = 2049;
    let halves = |sizes: &[usize]| TensorDesc::new(DType::F16, sizes);
    let large = halves(&[IMAGES, 16, 256, 256])?.channels_last();
    for device in devices() {
        let (mut x, mut y) = (Tensor::zeros(device, &large)?, Tensor::zeros(device, &large)?);
        device.plan(&Fill::new(&large, 1.0)?)?.run(x.view_mut())?;
        let last = x.view_mut().narrow(0, IMAGES - 1, 1)?;
        device.plan(&Fill::new(last.desc(), -2.0)?)?.run(last)?;
        let expect = |name: &str, y: kernite::View<'_>, usual: f32, last: f32| -> Result<()> {
            for reduction in [Reduction::Minimum, Reduction::Maximum] {
                let mut each = filled(device, &[IMAGES, 1, 1, 1], f32::NAN);
                device.plan(&Reduce::new(reduction, y.desc(), each.desc())?)?.run(y, each.view_mut())?;
                for (image, got) in values(&each).into_iter().enumerate() {
                    let right = if image == IMAGES - 1 { last } else { usual };
                    assert!((got - right).abs() <= 2e-3 * right.abs(), "{name} on {device:?}: image {image} has {got}");
                }
            }
            Ok(())
        };

        device.plan(&Activation::leaky_relu(0.25).forward(&large)?)?.run(x.view(), y.view_mut())?;
        expect("activation", y.view(), 1.0, -0.5)?;
        device.plan(&Lrn::new(1).alpha(1.0).beta(1.0).forward(&large)?)?.run(x.view(), y.view_mut())?;
        expect("lrn", y.view(), 0.5, -0.4)?;
        let pool = Pool::max([2, 2]).forward(&large)?;
        device.plan(&pool)?.run(x.view(), y.view_mut().part(pool.output(), 0)?)?;
        expect("pool", y.view().part(pool.output(), 0)?, 1.0, -2.0)?;

        let (ones, zeros, others) = (filled(device, &[16], 1.0), filled(device, &[16], 0.0), (IMAGES - 1) as f32);
        let norm = device.plan(&BatchNorm::new().epsilon(0.0).training(&large)?.without_saved_statistics())?;
        norm.run(x.view(), ones.view(), zeros.view(), None, y.view_mut(), None, None)?;
        expect("batch norm", y.view(), others.sqrt().recip(), -others.sqrt())?;

        let mut w = Tensor::from_slice(device, &halves(&[16, 16, 1, 1])?, &[f16::from_f32(0.25); 256])?;
        device.plan(&Conv::new().backward_data(&large, w.desc(), &large)?)?.run(
            x.view(),
            w.view(),
            y.view_mut().blend(0.5, 0.0),
        )?;
        expect("data gradient", y.view(), 2.0, -4.0)?;
        device.plan(&Conv::new().forward(&large, w.desc())?)?.run(x.view(), w.view(), y.view_mut())?;
        expect("convolution", y.view(), 4.0, -8.0)?;
        let head = y.view_mut().narrow(0, 1, IMAGES - 2)?;
        device.plan(&Fill::new(head.desc(), 0.0)?)?.run(head)?;
        let gradient = device.plan(&Conv::new().backward_filter(&large, &large, w.desc())?)?;
        gradient.run(x.view(), y.view(), w.view_mut().blend(1.0 / 65536.0, 0.0))?;
        assert_eq!(w.to_vec::<f16>()?, [f16::from_f32(4.0 + 16.0); 256]);
    }
    Ok(())
}
