//! The portable kernels compile as CUDA, with no warning and no spill.

use super::compile_tests::Compiler;
use crate::gpu::capabilities::Level;
use crate::op::Operation;
use crate::op::{
    Activation, BatchNorm, Binary, BinaryFn, Conv, Convert, CrossEntropy, Dropout, Expression, Fill, Gather, Lrn, Norm,
    Optimizer, Pointwise, Pool, Reduce, Reduction, Resize, Softmax,
};
use crate::op::{AffineGrid, AffineGridBackward, GridSample};
use crate::{DType, Result, TensorDesc};

/// A batch of 128 square images in three common pairs of type and layout.
fn images(channels: usize, side: usize) -> Result<[TensorDesc; 3]> {
    let desc = TensorDesc::new(DType::F32, &[128, channels, side, side])?;
    Ok([desc.with_dtype(DType::F16).channels_last(), desc, desc.with_dtype(DType::F64)])
}

#[test]
fn pooling_compiles() -> Result<()> {
    let mut compiler = Compiler::new();
    let overlapping = Pool::max([3, 3]).stride([2, 2]).padding([1, 1]);
    let average = Pool::average([3, 3]).stride([1, 1]).padding([1, 1]);
    for pool in [overlapping, average, Pool::max([2, 2]), Pool::max([6, 6]), Pool::global_average()] {
        for x in images(64, 56)? {
            let forward = pool.forward(&x)?;
            compiler.check_best(&forward, Level::Sm90);
            compiler.check_best(&pool.backward(&x, forward.output())?, Level::Sm90);
        }
    }
    Ok(())
}

#[test]
fn normalisation_compiles() -> Result<()> {
    let mut compiler = Compiler::new();
    for x in images(1024, 14)? {
        compiler.check_best(&Lrn::new(5).forward(&x)?, Level::Sm90);
        compiler.check_best(&Lrn::new(5).backward(&x, &x)?, Level::Sm90);
        for norm in [BatchNorm::new(), BatchNorm::new().residual(&x).activation(Activation::relu())] {
            compiler.check_best(&norm.training(&x)?.with_running_statistics(), Level::Sm90);
            compiler.check_best(&norm.backward(&x, &x)?, Level::Sm90);
        }
        compiler.check_best(&Softmax::over([1]).forward(&x)?, Level::Sm90);
    }
    Ok(())
}

#[test]
fn norms_of_rows_stay_in_registers() -> Result<()> {
    let mut compiler = Compiler::new();
    for (dtype, width) in [(DType::BF16, 768), (DType::F32, 96), (DType::F16, 8192)] {
        let x = TensorDesc::new(dtype, &[16384, width])?;
        let norm = Norm::layer([1]).scale(DType::F32).bias(DType::F32).residual(&x);
        let (forward, backward) = (norm.training(&x)?.with_sum(&x)?, norm.backward(&x, &x)?);
        for ranked in [Compiler::ranked(&forward, Level::Sm90), Compiler::ranked(&backward, Level::Sm90)] {
            assert_eq!(ranked[0].0, "norm-rows");
            compiler.check(&ranked[0].1, Level::Sm90);
        }
    }
    Ok(())
}

#[test]
fn norms_and_resizing_of_images_compile() -> Result<()> {
    let mut compiler = Compiler::new();
    let silu = Expression::result().activate(Activation::silu());
    for (x, resize) in images(320, 64)?.into_iter().zip([Resize::linear(), Resize::cubic(-0.75)]) {
        for norm in [Norm::group(32), Norm::layer([1])] {
            let norm = norm.scale(x.dtype()).bias(x.dtype());
            compiler.check_best(&norm.forward(&x)?.then(&silu, &[])?, Level::Sm90);
            compiler.check_best(&norm.backward(&x, &x)?, Level::Sm90);
        }
        let forward = resize.forward(&x, [128, 128])?;
        compiler.check_best(&forward, Level::Sm90);
        compiler.check_best(&resize.backward(&x, forward.output())?, Level::Sm90);
    }
    Ok(())
}

#[test]
fn the_sampler_compiles() -> Result<()> {
    let mut compiler = Compiler::new();
    for x in &images(64, 128)?[..2] {
        let affine = AffineGrid::new(&TensorDesc::new(x.dtype(), &[128, 2, 3])?, [96, 96], true)?;
        let (sampler, grid) = (GridSample::new().align_corners(true), affine.output());
        let forward = sampler.forward(x, grid)?;
        compiler.check_best(&affine, Level::Sm90);
        compiler.check_best(&AffineGridBackward::new(grid, true)?, Level::Sm90);
        compiler.check_best(&forward, Level::Sm90);
        compiler.check_best(&sampler.backward(x, grid, forward.output())?, Level::Sm90);
    }
    Ok(())
}

#[test]
fn the_small_steps_compile_for_an_old_card() -> Result<()> {
    let (mut compiler, level) = (Compiler::new(), Level::Cuda);
    let [packed, planar, _] = images(64, 14)?;
    let (logits, labels) = (TensorDesc::new(DType::BF16, &[128, 10])?, TensorDesc::new(DType::I32, &[128])?);
    let small = TensorDesc::new(DType::F32, &[1, 64, 1, 1])?;
    compiler.check_best(&Fill::new(&labels, 3.0)?, level);
    compiler.check_best(&Convert::new(&planar, &packed)?, level);
    compiler.check_best(&Binary::new(BinaryFn::Add, &planar, &small, &planar)?, level);
    compiler.check_best(&Activation::gelu().backward(&packed, &packed)?, level);
    compiler.check_best(&Reduce::new(Reduction::ArgMaximum, &packed, &small.with_dtype(DType::I64))?, level);
    compiler.check_best(&Softmax::over([1]).log(true).backward(&logits, &logits)?, level);
    compiler.check_best(&CrossEntropy::new(&logits, &labels)?, level);
    compiler.check_best(&Dropout::new(&packed, 0.5)?, level);
    compiler.check_best(&Gather::new(&planar.with_dtype(DType::U8), &labels, &planar)?.with_start()?, level);
    compiler.check_best(&Optimizer::adam().step(&planar, &planar)?, level);
    Ok(())
}

#[test]
fn every_function_of_an_expression_compiles() -> Result<()> {
    let (mut compiler, [a, b]) = (Compiler::new(), [0, 1].map(Expression::input));
    let unary = [
        Expression::abs,
        Expression::floor,
        Expression::ceil,
        Expression::round,
        Expression::trunc,
        Expression::sqrt,
        Expression::exp,
        Expression::exp_m1,
        Expression::ln,
        Expression::ln_1p,
        Expression::erf,
        Expression::sin,
        Expression::cos,
        Expression::tan,
        Expression::asin,
        Expression::acos,
        Expression::atan,
        Expression::sinh,
        Expression::cosh,
        Expression::asinh,
        Expression::acosh,
        Expression::atanh,
    ];
    let binary = [Expression::pow, Expression::modulo, Expression::minimum, std::ops::Div::div, Expression::atan2];
    let all = binary.into_iter().fold(a.clone(), |value, function| function(value, b.clone()));
    let chains = [unary.into_iter().fold(a, |value, function| function(value)).cast(DType::BF16), all];
    for (chain, dtype) in chains.iter().flat_map(|chain| [DType::F32, DType::F64, DType::I32].map(|it| (chain, it))) {
        let x = TensorDesc::new(dtype, &[7])?;
        compiler.check_best(&Pointwise::new(chain, &[x, x], &x)?, Level::Cuda);
    }
    Ok(())
}

#[test]
fn epilogues_compile_for_each_way_to_store() -> Result<()> {
    let mut compiler = Compiler::new();
    compiler.may_spill = true;
    let sum = Expression::result() + Expression::input(0) + Expression::input(1);
    let [packed, planar, _] = images(128, 28)?;
    let (halves, floats) = (planar.with_dtype(DType::F16), packed.with_dtype(DType::F32));
    for (x, taps) in [(packed, 3), (packed, 1), (floats, 3), (planar, 3), (planar, 1), (halves, 3)] {
        let conv =
            Conv::new().padding([taps / 2; 2]).allow_tf32(true).forward(&x, &x.resized(&[128, 128, taps, taps])?)?;
        let inputs = [TensorDesc::new(x.dtype(), &[128, 1, 1])?, x];
        compiler.check_best(&conv.then(&sum.clone().activate(Activation::silu()), &inputs)?, Level::Sm90);
    }
    Ok(())
}

/// Compiles the best engine whose name starts with `family`, for each pass.
fn check_passes(compiler: &mut Compiler, family: &str, conv: &Conv, x: &TensorDesc, filter: [usize; 4]) -> Result<()> {
    fn check(compiler: &mut Compiler, family: &str, operation: &impl Operation) {
        let ranked = Compiler::ranked(operation, Level::Sm90);
        let (_, recipe) = ranked.iter().find(|(engine, _)| engine.starts_with(family)).expect(family);
        compiler.check(recipe, Level::Sm90);
    }
    let w = x.resized(&filter)?;
    let forward = conv.forward(x, &w)?;
    check(compiler, family, &forward);
    check(compiler, family, &conv.backward_data(forward.output(), &w, x)?);
    check(compiler, family, &conv.backward_filter(x, forward.output(), &w)?);
    Ok(())
}

#[test]
fn depthwise_layers_compile() -> Result<()> {
    let mut compiler = Compiler::new();
    for (channels, side, taps, stride) in [(144, 56, 3, 1), (96, 112, 3, 2), (384, 14, 7, 1)] {
        let conv = Conv::new().groups(channels).stride([stride; 2]).padding([taps / 2; 2]);
        for x in images(channels, side)? {
            check_passes(&mut compiler, "depthwise", &conv, &x, [channels, 1, taps, taps])?;
        }
    }
    Ok(())
}

#[test]
fn transforms_compile() -> Result<()> {
    let mut compiler = Compiler::new();
    for x in &images(32, 48)?[1..] {
        for (family, taps) in [("winograd-fused", 3), ("winograd-4x4", 5), ("fft", 13)] {
            check_passes(&mut compiler, family, &Conv::new().padding([taps / 2; 2]), x, [32, 32, taps, taps])?;
        }
    }
    Ok(())
}
