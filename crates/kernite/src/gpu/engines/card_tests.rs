//! What other cards than Hopper would choose fits them, and compiles for them.

use super::compile_tests::Compiler;
use super::{Context, bids};
use crate::gpu::capabilities::{Capabilities, Level, card_rates};
use crate::gpu::launch::Together;
use crate::gpu::recipe::Recipe;
use crate::op::spec::sealed::HasSpec;
use crate::op::{Attention, BatchNorm, Conv, Diagonal, MatMul, Pool, Problem, Rnn, RnnCell, Softmax};
use crate::{DType, Result, TensorDesc};

/// A card's capability, its units, a unit's threads, a block's shared memory and its L2 cache in KiB, its clock in
/// MHz, its memory's GB/s, and how much slower f64 is.
const CARDS: [(&str, [usize; 8]); 6] = [
    ("Tesla T4", [75, 40, 1024, 64, 4096, 1590, 320, 32]),
    ("A100", [80, 108, 2048, 163, 40_960, 1410, 2039, 2]),
    ("GeForce RTX 3060", [86, 28, 1536, 99, 2304, 1777, 360, 64]),
    ("GeForce RTX 4090", [89, 128, 1536, 99, 73_728, 2520, 1008, 64]),
    ("B200", [100, 148, 2048, 227, 129_024, 1965, 7700, 2]),
    ("GeForce RTX 5090", [120, 170, 1536, 99, 98_304, 2410, 1792, 64]),
];

/// Each card's name, capabilities and architecture.
fn cards() -> impl Iterator<Item = (&'static str, Capabilities, String)> {
    CARDS.into_iter().map(|(model, [compute, units, unit_threads, shared, l2, clock, bandwidth, f64_penalty])| {
        let [lanes, tensor_lanes, l2_bytes_per_cycle] = card_rates(compute, model);
        let device = Capabilities {
            units,
            unit_threads,
            shared: shared << 10,
            l2_bytes: l2 << 10,
            clock: clock as f64 * 1e6,
            bandwidth: bandwidth as f64 * 1e9,
            lanes,
            f64_penalty,
            tensor_lanes,
            l2_bytes_per_cycle,
            ..Capabilities::h100(if compute < 80 { Level::Cuda } else { Level::Sm80 })
        };
        (model, device, format!("sm_{compute}"))
    })
}

/// The three passes of a layer of channels, side, filters, window, stride and groups.
fn layer(dtype: DType, [channels, side, filters, window, stride, groups]: [usize; 6]) -> Result<[Problem; 3]> {
    let x = TensorDesc::new(dtype, &[64, channels, side, side])?;
    let x = if dtype == DType::F16 { x.channels_last() } else { x };
    let w = x.resized(&[filters, channels / groups, window, window])?;
    let conv = Conv::new().stride([stride; 2]).padding([window / 2; 2]).groups(groups).allow_tf32(window != 3);
    let forward = conv.forward(&x, &w)?;
    let (data, filter) =
        (conv.backward_data(forward.output(), &w, &x)?, conv.backward_filter(&x, forward.output(), &w)?);
    Ok([forward.spec().problem(), data.spec().problem(), filter.spec().problem()])
}

fn product(dtype: DType, [m, n, k]: [usize; 3]) -> Result<Problem> {
    let operation = MatMul::new(&TensorDesc::new(dtype, &[m, k])?, &TensorDesc::new(dtype, &[k, n])?)?;
    Ok(operation.allow_tf32(true).spec().problem())
}

fn attention(width: usize) -> Result<[Problem; 2]> {
    let (x, causal) = (TensorDesc::new(DType::F16, &[4, 16, 2048, width])?, Attention::new().causal(Diagonal::TopLeft));
    let backward = causal.backward(&x, &x, &x, &x, &x, &TensorDesc::new(DType::F32, &[4, 16, 2048])?)?;
    Ok([causal.forward(&x, &x, &x)?.spec().problem(), backward.spec().problem()])
}

fn problems() -> Result<Vec<Problem>> {
    let layers = [
        [3, 224, 64, 7, 2, 1],
        [64, 56, 64, 3, 1, 1],
        [1024, 14, 256, 1, 1, 1],
        [144, 56, 144, 3, 1, 144],
        [32, 48, 32, 13, 1, 1],
    ];
    let mut all = Vec::new();
    for dtype in [DType::F16, DType::F32, DType::F64] {
        for sizes in layers {
            all.extend(layer(dtype, sizes)?);
        }
        let x = TensorDesc::new(dtype, &[64, 256, 28, 28])?;
        all.extend([product(dtype, [4096; 3])?, product(dtype, [1, 4096, 4096])?]);
        all.push(BatchNorm::new().training(&x)?.spec().problem());
        let (rnn, steps) =
            (Rnn::new(RnnCell::Lstm, 512, 512).allow_tf32(true), TensorDesc::new(dtype, &[100, 64, 512])?);
        all.push(rnn.training(&steps)?.spec().problem());
        all.push(Pool::max([3, 3]).forward(&x)?.spec().problem());
        all.push(Softmax::over([1]).forward(&x)?.spec().problem());
    }
    for width in [64, 128, 256] {
        all.extend(attention(width)?);
    }
    Ok(all)
}

/// The quickest offer, after checking that none asks for more than the card has.
fn choice(problem: &Problem, model: &str, device: &Capabilities) -> (String, Recipe) {
    let all = bids(problem, Context { device, aligned: true, workspace_limit: None });
    let willing = all.into_iter().filter_map(|bid| Some((bid.engine, bid.outcome.ok()?))).map(|(engine, recipe)| {
        let recipe = recipe.fitted(device, 0).unwrap_or_else(|reason| panic!("{engine} on {model} {reason}"));
        assert!(recipe.seconds().is_finite(), "{engine} on {model}");
        for launch in recipe.launches() {
            let (threads, shared) = (launch.threads, launch.dynamic_shared);
            let most = (device.unit_threads / threads).min(device.shared / shared.max(1));
            assert!(launch.resident_blocks <= most, "{engine} counts on {} blocks on {model}", launch.resident_blocks);
            let is_held = launch.together != Together::Grid || launch.blocks <= launch.resident_blocks * device.units;
            assert!(is_held, "{engine} waits for {} blocks on {model}", launch.blocks);
        }
        (engine, recipe)
    });
    willing.min_by(|a, b| a.1.seconds().total_cmp(&b.1.seconds())).expect(model)
}

fn compile(problems: &[Problem]) {
    let mut compiler = Compiler::new();
    // Registers were budgeted with the compiler's code for Hopper.
    compiler.may_spill = true;
    for (model, device, architecture) in cards() {
        for problem in problems {
            compiler.check_for(&choice(problem, model, &device).1, &device, &architecture);
        }
    }
}

#[test]
fn every_offer_fits_every_card() -> Result<()> {
    let problems = problems()?;
    for (model, device, _) in cards() {
        problems.iter().for_each(|problem| drop(choice(problem, model, &device)));
    }
    Ok(())
}

#[test]
fn tensor_cores_are_chosen_where_they_are_faster() -> Result<()> {
    let halves = [[product(DType::F16, [4096; 3])?].as_slice(), &attention(64)?, &attention(256)?].concat();
    for (model, device, _) in cards() {
        let takes_them = |problem| choice(problem, model, &device).0.contains("mma");
        assert!(halves.iter().all(|problem| takes_them(problem) == (device.level >= Level::Sm80)), "{model}");
        let doubles = product(DType::F64, [4096; 3])?;
        assert_eq!(choice(&doubles, model, &device).0.contains("mma"), device.f64_penalty == 2, "{model}");
    }
    Ok(())
}

#[test]
fn a_few_choices_compile_for_every_card() -> Result<()> {
    let ([depthwise, ..], [forward, _]) = (layer(DType::F16, [144, 56, 144, 3, 1, 144])?, attention(128)?);
    compile(&[product(DType::F16, [4096; 3])?, depthwise, forward]);
    Ok(())
}

#[test]
#[ignore = "compiles several hundred kernels"]
fn every_choice_compiles_for_every_card() -> Result<()> {
    problems().map(|problems| compile(&problems))
}
