//! Bad settings and operands get an error that names them, and nothing is written.

use kernite::op::{Activation, BatchNorm, Binary, BinaryFn, Conv, CrossEntropy, Dropout, Epilogue, Lrn, MatMul};
use kernite::op::{AffineGrid, AffineGridBackward, GridSample, Norm, Resize};
use kernite::op::{Optimizer, Pool, Reduce, Reduction, Softmax, UpsampleBackward};
use kernite::{DType, Device, ErrorKind, Launch, Result, View};

use super::{cpu, filled, floats, invalid, refused, values};

#[test]
fn settings() {
    let (x, w, ints) = (floats(&[1, 4, 8, 8]), floats(&[6, 4, 3, 3]), floats(&[4]).with_dtype(DType::I32));
    invalid(Conv::new().dilation([0, 1]).forward(&x, &w), "dilation is [0, 1]");
    invalid(Conv::new().padding([1]).forward(&x, &w), "each of 2 spatial axes");
    invalid(Conv::new().padding([usize::MAX, 0]).forward(&x, &w), "padding is");
    invalid(Conv::new().groups(0).forward(&x, &w), "groups is 0");
    invalid(Conv::new().groups(2).forward(&x, &w), "x has 4 channels");
    invalid(Conv::new().groups(4).forward(&x, &floats(&[6, 1, 3, 3])), "6 filters");
    invalid(Conv::new().backward_data(&floats(&[1, 6, 7, 7]), &w, &x), "expected [1, 6, 6, 6]");
    invalid(Conv::new().fused(&x, &w, &Epilogue::new().bias(&floats(&[2, 3]))), "bias has sizes");
    invalid(Conv::new().stride([2, 2]).transposed(&floats(&[1, 6, 4, 4]), &w, [2, 0]), "extra is 2");
    invalid(Pool::max([2, 2]).padding([2, 0]).forward(&x), "padding is 2");
    invalid(Pool::max([2, 2]).output_size([5, 4]).forward(&x), "at most 4 fit");
    invalid(Pool::average([2, 2]).with_indices(&x), "only max pooling");
    invalid(Lrn::new(0).forward(&x), "window is 0");
    invalid(Lrn::new(5).k(0.0).forward(&x), "k is 0");
    invalid(BatchNorm::new().epsilon(-1.0).training(&x), "epsilon is -1");
    invalid(Activation::leaky_relu(f64::NAN).forward(&x), "NaN");
    invalid(Softmax::over([4]).forward(&x), "axes is [4]");
    invalid(Dropout::new(&x, f64::NAN), "probability is NaN");
    invalid(MatMul::new(&floats(&[2, 3]), &floats(&[4, 5])), "3 columns");
    invalid(Reduce::new(Reduction::Sum, &x, &floats(&[1, 2, 8, 8])), "y has sizes");
    invalid(Reduce::new(Reduction::Mean, &floats(&[0]), &floats(&[1])), "x is empty");
    invalid(CrossEntropy::new(&floats(&[3, 10]), &ints), "labels has sizes [4]");
    invalid(Optimizer::adam().betas(0.9, 1.0).step(&x, &x), "second decay is 1");
    invalid(UpsampleBackward::new(&x, [3, 2]), "do not divide");

    refused(Conv::new().forward(&x, &w.with_dtype(DType::F64)), ErrorKind::Unsupported, "w is f64");
    refused(Activation::relu().forward(&ints), ErrorKind::Unsupported, "x is i32");
    refused(Activation::gelu().backward_from_output(&x, &x), ErrorKind::Unsupported, "slope");
    refused(Binary::new(BinaryFn::Divide, &ints, &ints, &ints), ErrorKind::Unsupported, "floating-point output");
}

#[test]
fn norms_and_resizing() -> Result<()> {
    let (x, wider) = (floats(&[1, 4, 8, 8]), floats(&[1, 4, 8, 9]));
    invalid(Norm::layer([4]).forward(&x), "axis 4, but x has 4 axes");
    invalid(Norm::layer([usize::MAX]).forward(&x), "but x has 4 axes");
    invalid(Norm::rms([3, 3]).forward(&x), "axis 3 twice");
    invalid(Norm::layer([]).forward(&x), "axes is empty");
    invalid(Norm::group(3).forward(&x), "3 groups do not divide 4 channels");
    invalid(Norm::group(0).forward(&x), "0 groups");
    invalid(Norm::instance().forward(&floats(&[4])), "x has 1 axes");
    invalid(Norm::instance().epsilon(f64::NAN).forward(&x), "epsilon is NaN");
    invalid(Norm::instance().residual(&wider).forward(&x), "residual has sizes [1, 4, 8, 9]");
    invalid(Norm::instance().forward(&x)?.with_sum(&x), "no residual");
    invalid(Norm::instance().backward(&x, &wider), "dy has sizes");
    refused(Norm::instance().scale(DType::F16).forward(&x), ErrorKind::Unsupported, "scale is f16; expected f32");

    invalid(Resize::linear().forward(&x, [4]), "each of 2 spatial axes");
    invalid(Resize::linear().forward(&x, [4, 0]), "sizes [4, 0]");
    invalid(Resize::cubic(f64::NAN).forward(&x, [4, 4]), "coefficient is NaN");
    invalid(Resize::linear().coordinates([(1.0, 0.0)]).forward(&x, [4, 4]), "a pair for each of 2");
    invalid(Resize::linear().coordinates([(1.0, 0.0), (f64::NAN, 0.0)]).forward(&x, [4, 4]), "axis 3 has scale NaN");
    invalid(Resize::linear().coordinates([(1.0, 0.0); 2]).align_corners(true).forward(&x, [4, 4]), "both");
    invalid(Resize::linear().backward(&x, &floats(&[1, 3, 4, 4])), "[1, 3], but x of [1, 4]");
    refused(Resize::linear().forward(&x, [4, usize::MAX]), ErrorKind::Unsupported, "the limit is 16777216");
    let blurred = Resize::linear().antialias(true).coordinates([(1e6, 0.0); 2]);
    refused(blurred.forward(&x, [4, 4]), ErrorKind::Unsupported, "spans 4000000 of 8 pixels");
    Ok(())
}

#[test]
fn sampling() {
    let (sampler, x, grid) = (GridSample::new(), floats(&[2, 4, 8, 8]), floats(&[2, 5, 6, 2]));
    invalid(sampler.forward(&floats(&[2, 4, 8]), &grid), "x has sizes [2, 4, 8]");
    invalid(sampler.forward(&floats(&[2, 4, 0, 8]), &grid), "only the batch may be 0");
    invalid(sampler.forward(&x, &floats(&[2, 5, 6, 3])), "grid has sizes [2, 5, 6, 3]");
    invalid(sampler.forward(&x, &floats(&[3, 5, 6, 2])), "batch of 3, but x of 2");
    invalid(sampler.backward(&x, &grid, &x), "expected [2, 4, 5, 6]");
    refused(sampler.forward(&x, &grid.with_dtype(DType::F64)), ErrorKind::Unsupported, "grid is f64");
    invalid(AffineGrid::new(&floats(&[2, 3, 3]), [5, 6], true), "theta has sizes [2, 3, 3]");
    refused(AffineGrid::new(&floats(&[2, 2, 3]), [1 << 16; 2], true), ErrorKind::Unsupported, "points for each");
    invalid(AffineGridBackward::new(&x, true), "dgrid has sizes");
}

#[test]
fn operands() -> Result<()> {
    for device in testkit::devices() {
        let (x, ones, mut y) = (filled(device, &[2, 2], 3.0), filled(device, &[2], 1.0), filled(device, &[2, 2], 7.0));
        let relu = device.plan(&Activation::relu().forward(x.desc())?)?;
        invalid(relu.run(ones.view(), y.view_mut()), "x is f32[2], but the plan is for f32[2, 2]");
        invalid(relu.run(x.view().permute(&[1, 0])?, y.view_mut()), "with strides");
        invalid(relu.run(x.view().scaled(2.0), y.view_mut()), "cannot scale");

        let other = Device::open(if *device == cpu() { "cpu@portable" } else { "cpu" })?;
        invalid(relu.run(filled(&other, &[2, 2], 0.0).view(), y.view_mut()), "x is on cpu");
        invalid(relu.run_with(Launch::on(other.stream()), x.view(), y.view_mut()), "the stream is not");
        if device.kind() != other.kind() {
            invalid(relu.run(View::from_slice(x.desc(), &[0f32; 4])?, y.view_mut()), "host slice");
        }

        let norm = device.plan(&BatchNorm::new().training(x.desc())?)?;
        let (mut mean, mut spread) = (filled(device, &[2], 0.0), filled(device, &[2], 0.0));
        let mut train =
            |residual, saved| norm.run(x.view(), ones.view(), ones.view(), residual, y.view_mut(), saved, None);
        invalid(train(None, None), "the saved mean is missing");
        invalid(train(None, Some((mean.view_mut().blend(0.5, 0.5), spread.view_mut()))), "cannot blend");
        let (mut mean, mut spread) = (filled(device, &[2], 0.0), filled(device, &[2], 0.0));
        invalid(train(Some(x.view()), Some((mean.view_mut(), spread.view_mut()))), "the plan has none");
        assert_eq!(values(&y), [7.0; 4]);
    }
    Ok(())
}
