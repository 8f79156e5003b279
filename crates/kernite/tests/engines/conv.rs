//! Convolution: each pass on each kind of layer.

use kernite::op::Epilogue;
use kernite::{DType, Device, PlanOptions, Result, Tensor, TensorDesc, View};
use testkit::reference::{Activation, Conv};
use testkit::{Accuracy, Array, Trial, check};

use crate::formulas::Operands;
use crate::layers::{self, Layer};

/// The element type, and whether TF32 is allowed.
fn arithmetic(trial: &mut Trial, layer: &Layer) -> (DType, bool) {
    if layer.is_tf32 {
        return (DType::F32, true);
    }
    (trial.random.float_type(), trial.random.chance(0.35))
}

/// Now and then a workspace limit, under which engines block their work differently.
fn options(trial: &mut Trial) -> PlanOptions {
    if trial.random.chance(0.1) { PlanOptions::new().workspace_limit(4 << 20) } else { PlanOptions::new() }
}

fn product(sizes: &[usize]) -> usize {
    sizes.iter().product()
}

/// A tensor of its own with the filter's bytes, as `pack` needs.
pub fn owned(device: &Device, filter: View<'_>) -> Result<Tensor> {
    let (mut bytes, mut tensor) = (vec![0; filter.desc().span_bytes()], Tensor::zeros(device, filter.desc())?);
    filter.read_bytes(device.stream(), &mut bytes)?;
    tensor.view_mut().write_bytes(device.stream(), &bytes)?;
    Ok(tensor)
}

fn forward(trial: &mut Trial, layer: &Layer) -> Result<()> {
    let (dtype, tf32) = arithmetic(trial, layer);
    let (x, w) = (trial.input("x", dtype, &layer.x)?, trial.input("w", dtype, &layer.w)?);
    let y = trial.output("y", dtype, &layer.y())?;
    let accuracy = Accuracy::of_products(dtype, product(&layer.w[1..]), tf32);
    let (conv, sums) = (layer.conv.operation().allow_tf32(tf32), layer.conv.forward(&x.values, &w.values));
    let packs = trial.random.chance(0.25);
    let options = options(trial).packed_filter(packs);
    if trial.random.chance(0.25) {
        let mut operands = Operands::new(&layer.y());
        let (epilogue, largest) = operands.epilogue(trial, dtype, &y.blend(&sums))?;
        trial.expect_stored(&y, epilogue.array(&layer.y()), accuracy.at_least(largest));
        let operation = conv.forward(&x.desc, &w.desc)?.then(&epilogue.expression, &operands.descs())?;
        trial.run_with(&operation.with_output(&y.desc)?, &options, |plan, on| {
            let packed = packs.then(|| plan.pack(owned(plan.device(), on.read(&w))?)).transpose()?;
            let w = packed.as_ref().map_or(on.read(&w), |packed| packed.view());
            plan.run_with(on.launch(), on.read(&x), w, &operands.views(on), &operands.scalars, on.write(&y))
        });
        return Ok(());
    }
    if trial.random.chance(0.55) {
        trial.expect(&y, &sums, accuracy);
        trial.run_with(&conv.forward(&x.desc, &w.desc)?.with_output(&y.desc)?, &options, |plan, on| {
            let packed = packs.then(|| plan.pack(owned(plan.device(), on.read(&w))?)).transpose()?;
            plan.run_with(on.launch(), on.read(&x), packed.as_ref().map_or(on.read(&w), |it| it.view()), on.write(&y))
        });
        return Ok(());
    }

    let (mut epilogue, mut stored, mut bias, mut residual) = (Epilogue::new(), y.blend(&sums), None, None);
    if trial.random.chance(0.8) {
        let desc = TensorDesc::strided(dtype, &layer.w[..1], &[trial.random.pick(&[1, 1, 1, 1, 2])])?;
        let bias = bias.insert(trial.generated("bias", &desc, |random| random.real(-1.0, 1.0)));
        let per_channel = bias.values.reshaped(&[&layer.w[..1], &vec![1; layer.w.len() - 2]].concat());
        (epilogue, stored) = (epilogue.bias(&desc), stored.zip(&per_channel, |sum, bias| sum + bias));
    }
    if trial.random.chance(0.5) {
        let unscaled = trial.input("residual", dtype, &layer.y())?;
        let residual = residual.insert(trial.scale(unscaled));
        (epilogue, stored) =
            (epilogue.residual(&residual.desc), stored.zip(&residual.scaled(), |sum, more| sum + more));
    }
    let accuracy = accuracy.at_least(stored.magnitude());
    if let Some(activation) = Activation::fused(&mut trial.random) {
        (epilogue, stored) = (epilogue.activation(activation.operation()), stored.map(|sum| activation.value(sum)));
    }
    trial.expect_stored(&y, stored, accuracy);
    trial.run_with(&conv.fused(&x.desc, &w.desc, &epilogue)?.with_output(&y.desc)?, &options, |plan, on| {
        let packed = packs.then(|| plan.pack(owned(plan.device(), on.read(&w))?)).transpose()?;
        let [bias, residual] = [&bias, &residual].map(|extra| extra.as_ref().map(|extra| on.read(extra)));
        let w = packed.as_ref().map_or(on.read(&w), |packed| packed.view());
        plan.run_with(on.launch(), on.read(&x), w, bias, residual, on.write(&y))
    });
    Ok(())
}

fn backward_data(trial: &mut Trial, layer: &Layer) -> Result<()> {
    let (dtype, tf32) = arithmetic(trial, layer);
    let (dy, w) = (trial.input("dy", dtype, &layer.y())?, trial.input("w", dtype, &layer.w)?);
    let dx = trial.output("dx", dtype, &layer.x)?;
    let accuracy = Accuracy::of_products(dtype, product(&layer.w) / layer.x[1], tf32);
    trial.expect(&dx, &layer.conv.backward_data(&dy.values, &w.values, &layer.x), accuracy);
    let operation = layer.conv.operation().allow_tf32(tf32).backward_data(&dy.desc, &w.desc, &dx.desc)?;
    let packs = trial.random.chance(0.2);
    let options = options(trial).packed_filter(packs);
    trial.run_with(&operation, &options, |plan, on| {
        let packed = packs.then(|| plan.pack(owned(plan.device(), on.read(&w))?)).transpose()?;
        plan.run_with(on.launch(), on.read(&dy), packed.as_ref().map_or(on.read(&w), |it| it.view()), on.write(&dx))
    });
    Ok(())
}

fn backward_filter(trial: &mut Trial, layer: &Layer) -> Result<()> {
    let (dtype, tf32) = arithmetic(trial, layer);
    let (x, dy) = (trial.input("x", dtype, &layer.x)?, trial.input("dy", dtype, &layer.y())?);
    let dw = trial.output("dw", dtype, &layer.w)?;
    let accuracy = Accuracy::of_products(dtype, product(&layer.y()) / layer.w[0], tf32);
    trial.expect(&dw, &layer.conv.backward_filter(&x.values, &dy.values, &layer.w), accuracy);
    let operation = layer.conv.operation().allow_tf32(tf32).backward_filter(&x.desc, &dy.desc, &dw.desc)?;
    let options = options(trial);
    trial.run_with(&operation, &options, |plan, on| {
        plan.run_with(on.launch(), on.read(&x), on.read(&dy), on.write(&dw))
    });
    Ok(())
}

/// The extra positions are those of less padding, and zeros where there is none.
#[test]
fn a_transposed_convolution_takes_extra_positions_up_to_its_dilation() {
    check("conv transposed", 60, |trial| {
        let kinds: [fn(&mut Trial) -> Layer; 3] = [layers::arbitrary, layers::dense, layers::grouped];
        let draw = trial.random.pick(&kinds);
        let mut layer = draw(trial);
        let (dtype, tf32) = arithmetic(trial, &layer);
        let (sizes, mut extra) = (layer.y(), Vec::new());
        let (mut reached, mut whole) = (layer.x.clone(), layer.x.clone());
        let operation = layer.conv.operation().allow_tf32(tf32);
        let Conv { stride, dilation, pad_before, pad_after, .. } = &mut layer.conv;
        for axis in 0..stride.len() {
            extra.push(trial.random.size(0..=stride[axis].max(dilation[axis]) - 1));
            let padded = (sizes[2 + axis] - 1) * stride[axis] + (layer.w[2 + axis] - 1) * dilation[axis] + 1;
            let Some(size) = (padded + extra[axis]).checked_sub(pad_before[axis] + pad_after[axis] + 1) else {
                return Ok(());
            };
            pad_after[axis] = pad_after[axis].saturating_sub(extra[axis]);
            let Some(inside) = padded.checked_sub(pad_before[axis] + pad_after[axis] + 1) else { return Ok(()) };
            (reached[2 + axis], whole[2 + axis]) = (inside + 1, size + 1);
        }
        let (x, w, y) =
            (trial.input("x", dtype, &sizes)?, trial.input("w", dtype, &layer.w)?, trial.output("y", dtype, &whole)?);
        let sums = layer.conv.backward_data(&x.values, &w.values, &reached);
        let is_reached = |index: &[usize]| index.iter().zip(&reached).all(|(at, size)| at < size);
        let expected = Array::from_fn(&whole, |index| if is_reached(index) { sums.at(index) } else { 0.0 });
        trial.expect(&y, &expected, Accuracy::of_products(dtype, product(&layer.w) / layer.x[1], tf32));
        trial.run(&operation.transposed(&x.desc, &w.desc, &extra)?.with_output(&y.desc)?, |plan, on| {
            plan.run_with(on.launch(), on.read(&x), on.read(&w), on.write(&y))
        });
        Ok(())
    });
}

/// Checks all three passes of one layer, in a few layouts and types.
pub fn each_pass(name: &str, layer: &Layer) {
    check(&format!("forward of {name}"), 2, |trial| forward(trial, layer));
    check(&format!("data gradient of {name}"), 2, |trial| backward_data(trial, layer));
    check(&format!("filter gradient of {name}"), 2, |trial| backward_filter(trial, layer));
}

#[test]
fn a_stem_may_have_more_images_than_are_folded_at_a_time() {
    let conv = Conv::uniform(2, 2, 1);
    each_pass("a large stem", &Layer { conv, x: vec![4, 3, 370, 370], w: vec![2, 3, 3, 3], is_tf32: true });
}

#[test]
#[ignore = "meant for a GPU, and slow elsewhere"]
fn long_layers() {
    check("conv long forward", 24, |trial| {
        let layer = layers::long(trial);
        forward(trial, &layer)
    });
    check("conv long backward_data", 24, |trial| {
        let layer = layers::long(trial);
        backward_data(trial, &layer)
    });
    check("conv long backward_filter", 12, |trial| {
        let layer = layers::long(trial);
        backward_filter(trial, &layer)
    });
}

macro_rules! passes {
    ($($kind:ident: $cases:literal),*) => {$(
        mod $kind {
            passes!($kind, $cases, forward, backward_data, backward_filter);
        }
    )*};
    ($kind:ident, $cases:literal, $($pass:ident),*) => {$(
        #[test]
        fn $pass() {
            super::check(concat!("conv ", stringify!($kind), " ", stringify!($pass)), $cases, |trial| {
                let layer = super::layers::$kind(trial);
                super::$pass(trial, &layer)
            });
        }
    )*};
}

passes!(depthwise: 32, overpadded: 32, patches: 12, pointwise: 24, strided: 32, tf32_planes: 24);

passes!(arbitrary: 120, lopsided: 40, dense: 40, grouped: 40, planes: 40, volumes: 24, wide: 16, tf32: 12);
