//! Times what fusion costs: `cargo run --release --example fusion [DEVICE] [TYPE] [BATCH] [PART OF A NAME]`.
//!
//! A chain of six pointwise operations is held against a copy that moves as many bytes, and a convolution with a bias,
//! a residual and an activation against the bare one. Each ratio is of times, so 1 means that the fused work is free.

mod timing;

use kernite::op::{Activation, Conv, Convert, Epilogue, Expression, Pointwise};
use kernite::{DType, Device, DeviceKind, PlanOptions, Result, Tensor, TensorDesc};
use timing::{filled, recorded, seconds};

/// Those of `bench/layers.py` with 64 channels or more: channels, side, filters, window, stride, dilation, groups.
const LAYERS: [(&str, [usize; 7]); 16] = [
    ("1x1-64-256", [64, 56, 256, 1, 1, 1, 1]),
    ("1x1-512-128", [512, 28, 128, 1, 1, 1, 1]),
    ("1x1-512-1024-s2", [512, 28, 1024, 1, 2, 1, 1]),
    ("1x1-1024-256", [1024, 14, 256, 1, 1, 1, 1]),
    ("1x1-512-2048", [512, 7, 2048, 1, 1, 1, 1]),
    ("3x3-64", [64, 56, 64, 3, 1, 1, 1]),
    ("3x3-128", [128, 28, 128, 3, 1, 1, 1]),
    ("3x3-128-s2", [128, 56, 128, 3, 2, 1, 1]),
    ("3x3-256", [256, 14, 256, 3, 1, 1, 1]),
    ("3x3-512", [512, 7, 512, 3, 1, 1, 1]),
    ("3x3-256-dilated", [256, 17, 256, 3, 1, 2, 1]),
    ("5x5-64-192", [64, 27, 192, 5, 1, 1, 1]),
    ("3x3-256-g32", [256, 28, 256, 3, 1, 1, 32]),
    ("depthwise-3x3", [144, 56, 144, 3, 1, 1, 144]),
    ("depthwise-3x3-s2", [96, 112, 96, 3, 2, 1, 96]),
    ("depthwise-7x7", [384, 14, 384, 7, 1, 1, 384]),
];

/// Each has six operations, and comes with the number of its inputs.
fn chains() -> [(&'static str, usize, Expression); 4] {
    let ([a, b, c], scalar, real) =
        ([0, 1, 2].map(|index| move || Expression::input(index)), Expression::scalar(0), Expression::real);
    let (relu, silu) = (Activation::relu(), Activation::silu());
    [
        (
            "chain-1-arithmetic",
            1,
            ((a() * scalar.clone() + real(0.5)).activate(relu) * a() - real(1.0)).minimum(real(6.0)),
        ),
        ("chain-1-silu", 1, ((a() * scalar.clone() + real(0.5)).activate(silu) * a() - real(1.0)).minimum(real(6.0))),
        ("chain-3-arithmetic", 3, ((a() * b() + c()) * scalar.clone() - a()).activate(relu).minimum(real(6.0))),
        ("chain-3-silu", 3, ((a() * scalar + b()).activate(silu) * c() - a()).minimum(real(6.0))),
    ]
}

/// The seconds of a copy and of the chain, over tensors of `bytes` each.
fn chain(device: &Device, dtype: DType, bytes: usize, inputs: usize, expression: &Expression) -> Result<[f64; 2]> {
    let desc = TensorDesc::new(dtype, &[bytes / dtype.size()])?;
    let tensors = (0..inputs).map(|_| filled(device, &desc, 3.0)).collect::<Result<Vec<_>>>()?;
    let (views, mut out) = (Vec::from_iter(tensors.iter().map(Tensor::view)), Tensor::zeros(device, &desc)?);
    let plan = device.plan(&Pointwise::new(expression, &vec![desc; inputs], &desc)?)?;
    let chain = recorded(device, || plan.run(&views, &[1.5], out.view_mut()))?;

    let half = TensorDesc::new(dtype, &[desc.len() * (inputs + 1) / 2])?;
    let (from, mut to) = (filled(device, &half, 3.0)?, Tensor::zeros(device, &half)?);
    let plan = device.plan(&Convert::new(&half, &half)?)?;
    seconds(device, [&recorded(device, || plan.run(from.view(), to.view_mut()))?, &chain])
}

/// The seconds of the bare layer, and of it with a bias, a residual and ReLU or SiLU; and the last one's engine.
fn layer(device: &Device, x: &TensorDesc, w: &TensorDesc, conv: &Conv) -> Result<([f64; 3], String)> {
    let options = PlanOptions::new().packed_filter(true);
    let (input, bare) = (filled(device, x, 1.0)?, conv.forward(x, w)?);
    let filter = || filled(device, w, (w.sizes()[0] as f64 / w.len() as f64).sqrt());
    let (mut y, residual) = (Tensor::zeros(device, bare.output())?, filled(device, bare.output(), 1.0)?);
    let bias = filled(device, &TensorDesc::new(x.dtype(), &w.sizes()[..1])?, 1.0)?;

    let plan = device.plan_with(&bare, &options)?;
    let packed = plan.pack(filter()?)?;
    let bare = recorded(device, || plan.run(input.view(), packed.view(), y.view_mut()))?;
    let mut fused = |activation| {
        let epilogue = Epilogue::new().bias(bias.desc()).residual(residual.desc()).activation(activation);
        let plan = device.plan_with(&conv.fused(x, w, &epilogue)?, &options)?;
        let packed = plan.pack(filter()?)?;
        let run = || plan.run(input.view(), packed.view(), Some(bias.view()), Some(residual.view()), y.view_mut());
        recorded(device, run).map(|recording| (recording, plan.engine().to_string()))
    };
    let ((relu, _), (silu, engine)) = (fused(Activation::relu())?, fused(Activation::silu())?);
    Ok((seconds(device, [&bare, &relu, &silu])?, engine))
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let argument = |place: usize| std::env::args().nth(place);
    let device = &Device::open(argument(1).as_deref().unwrap_or("auto"))?;
    let is_cuda = device.kind() == DeviceKind::Cuda;
    let dtype: DType = argument(2).as_deref().unwrap_or("f32").parse()?;
    let batch = argument(3).map_or(Ok(if is_cuda { 128 } else { 8 }), |text| text.parse())?;
    let part = argument(4).unwrap_or_default();
    println!("{dtype} on {}, batch {batch}", device.model());

    for (name, inputs, expression) in chains().into_iter().filter(|(name, ..)| name.contains(&part)) {
        let [copy, chain] = chain(device, dtype, if is_cuda { 256 << 20 } else { 128 << 20 }, inputs, &expression)?;
        println!("{name:22} copy {:8.3} ms   chain {:.2}", copy * 1e3, chain / copy);
    }
    for (name, [channels, side, filters, window, stride, dilation, groups]) in LAYERS {
        let conv = Conv::new().stride([stride; 2]).dilation([dilation; 2]).padding([window / 2 * dilation; 2]);
        let conv = conv.groups(groups).allow_tf32(true);
        let x = TensorDesc::new(dtype, &[batch, channels, side, side])?;
        let w = TensorDesc::new(dtype, &[filters, channels / groups, window, window])?;
        for (layout, x, w) in [("nchw", x, w), ("nhwc", x.channels_last(), w.channels_last())] {
            let name = format!("{name} {layout}");
            if name.contains(&part) {
                let ([bare, relu, silu], engine) = layer(device, &x, &w, &conv)?;
                println!(
                    "{name:22} bare {:8.3} ms   relu {:.2}   silu {:.2}   {engine}",
                    bare * 1e3,
                    relu / bare,
                    silu / bare
                );
            }
        }
    }
    Ok(())
}
