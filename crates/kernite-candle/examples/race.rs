//! Times candle with its own operations and with Kernite's, in turns in one process.

use std::time::Instant;

use candle_core::{DType, Device, Module, ModuleT, Result, Tensor, Var};
use candle_nn::{AdamW, Conv2d, Conv2dConfig, Linear, Optimizer, ParamsAdamW, VarBuilder, VarMap};
use kernite_candle::{Activation, BatchNorm, Conv, Pool, conv, pool};

const ROUNDS: usize = 7;

fn main() -> Result<()> {
    let (x, w) =
        (Var::randn(0f32, 1.0, (8, 64, 56, 56), &Device::Cpu)?, Var::randn(0f32, 0.1, (64, 64, 3, 3), &Device::Cpu)?);
    race("3x3 layer, forward and backward", |uses_kernite| {
        let y =
            if uses_kernite { conv(&x, &w, None, &Conv::new().padding([1, 1]))? } else { x.conv2d(&w, 1, 1, 1, 1)? };
        y.backward().map(drop)
    })?;

    let images = Tensor::rand(0f32, 1.0, (128, 1, 28, 28), &Device::Cpu)?;
    let labels = Tensor::from_iter((0..128u32).map(|index| index % 10), &Device::Cpu)?;
    let mut nets = [Net::new()?, Net::new()?];
    race("reference net, one step of 128", |uses_kernite| {
        nets[usize::from(uses_kernite)].step(&images, &labels, uses_kernite)
    })
}

fn race(name: &str, mut work: impl FnMut(bool) -> Result<()>) -> Result<()> {
    let mut times = [Vec::new(), Vec::new()];
    for uses_kernite in [false, true].repeat(ROUNDS) {
        let start = Instant::now();
        work(uses_kernite)?;
        times[usize::from(uses_kernite)].push(start.elapsed());
    }
    let [theirs, ours] = times.map(|mut times| *times.select_nth_unstable(ROUNDS / 2).1);
    println!(
        "{name}: candle {theirs:.1?}, with Kernite {ours:.1?}, {:.1} times as fast",
        theirs.div_duration_f64(ours)
    );
    Ok(())
}

struct Net {
    blocks: [Block; 2],
    head: [Linear; 2],
    optimizer: AdamW,
}

impl Net {
    fn new() -> Result<Self> {
        let variables = VarMap::new();
        let named = VarBuilder::from_varmap(&variables, DType::F32, &Device::Cpu);
        Ok(Self {
            blocks: [Block::new(1, 32, named.pp("0"))?, Block::new(32, 64, named.pp("1"))?],
            head: [candle_nn::linear(3136, 128, named.pp("2"))?, candle_nn::linear(128, 10, named.pp("3"))?],
            optimizer: AdamW::new(variables.all_vars(), ParamsAdamW { weight_decay: 0.0, ..Default::default() })?,
        })
    }

    fn step(&mut self, images: &Tensor, labels: &Tensor, uses_kernite: bool) -> Result<()> {
        let features = self.blocks.iter().try_fold(images.clone(), |x, block| block.forward(&x, uses_kernite))?;
        let logits = features.flatten_from(1)?.apply(&self.head[0])?.relu()?.apply(&self.head[1])?;
        self.optimizer.backward_step(&candle_nn::loss::cross_entropy(&logits, labels)?)
    }
}

/// Convolution, batch norm, ReLU and max pooling.
struct Block {
    conv: Conv2d,
    norm: candle_nn::BatchNorm,
    fused: BatchNorm,
}

impl Block {
    fn new(channels: usize, filters: usize, named: VarBuilder<'_>) -> Result<Self> {
        let padded = Conv2dConfig { padding: 1, ..Default::default() };
        let conv = candle_nn::conv2d(channels, filters, 3, padded, named.pp("conv"))?;
        let norm = candle_nn::batch_norm(filters, 1e-5, named.pp("norm"))?;
        let (weight, bias) = norm.weight_and_bias().expect("it is affine by default");
        let (mean, variance) = (Var::from_tensor(norm.running_mean())?, Var::from_tensor(norm.running_var())?);
        let fused = BatchNorm::new(weight, bias, &mean, &variance).activation(Activation::relu());
        Ok(Self { conv, norm, fused })
    }

    fn forward(&self, x: &Tensor, uses_kernite: bool) -> Result<Tensor> {
        if !uses_kernite {
            return self.norm.forward_t(&self.conv.forward(x)?, true)?.relu()?.max_pool2d(2);
        }
        let x = conv(x, self.conv.weight(), self.conv.bias(), &Conv::new().padding([1, 1]))?;
        pool(&self.fused.forward_t(&x, true)?, &Pool::max([2, 2]))
    }
}
