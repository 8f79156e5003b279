//! Small, ragged problems that between them reach every GPU kernel.

use kernite::op::{
    Activation, Attention, BatchNorm, Binary, BinaryFn, Conv, Convert, CrossEntropy, Diagonal, Dropout, Epilogue, Fill,
    Gather, Lrn, MatMul, Operation, Optimizer, Pool, Reduce, Reduction, Softmax,
};
use kernite::op::{AffineGrid, AffineGridBackward, GridSample, Norm, Resize};
use kernite::op::{Ctc, Dot, Rnn, RnnCell, RnnDirection};
use kernite::{DType, Result, TensorDesc};

pub trait Sample {
    fn run(&mut self, operation: &impl Operation) -> Result<()>;

    fn for_portable_kernels(&mut self) -> Result<()> {
        for (dtype, is_packed) in [(DType::F16, true), (DType::F32, false)] {
            let x = image(dtype, [2, 8, 7, 6], is_packed)?;
            self.elements(&x, &image(dtype, [2, 8, 7, 6], !is_packed)?)?;
            self.pools(&x)?;
            self.norms(&image(dtype, [2, 8, 13, 11], is_packed)?)?;
            self.resampling(&x)?;
            self.folds(&image(dtype, if is_packed { [3, 8, 19, 19] } else { [3, 2, 27, 27] }, is_packed)?)?;
            self.convolution(&Conv::new().padding([1, 1]), &x, [8, 8, 3, 3])?;
            self.convolution(&Conv::new().groups(8).stride([2, 2]).padding([1, 1]), &x, [8, 1, 3, 3])?;
            self.convolution(&Conv::new().groups(8).padding([3, 3]), &x, [8, 1, 7, 7])?;
        }
        self.convolution(
            &Conv::new().groups(2).padding([1, 1]),
            &image(DType::F32, [2, 6, 9, 7], false)?,
            [8, 3, 3, 3],
        )?;
        let stem = Conv::new().stride([2, 2]).padding([2, 2]);
        self.convolution(&stem, &image(DType::F16, [2, 3, 13, 11], true)?, [8, 3, 5, 5])?;
        self.convolution(&Conv::new().padding([2, 2]), &image(DType::F32, [3, 3, 13, 11], false)?, [5, 3, 5, 5])?;
        let volume = TensorDesc::new(DType::F32, &[2, 3, 4, 7, 5])?;
        self.convolution(&Conv::new().padding([1, 1, 1]), &volume, [5, 3, 3, 3, 3])?;
        let dilated = Conv::new().padding([9, 2]).dilation([9, 2]);
        self.convolution(&dilated, &image(DType::F32, [2, 8, 7, 6], true)?, [2, 8, 3, 3])?;
        let wide = TensorDesc::new(DType::F16, &[200, 200])?;
        self.run(&MatMul::new(&TensorDesc::new(DType::F16, &[3, 200])?, &wide)?)?;
        self.run(&MatMul::new(&wide, &TensorDesc::new(DType::F16, &[200, 1])?)?)?;
        self.attention(DType::F16, 67, 72)?;
        self.attention(DType::F32, 3, 7)?;
        self.sequences()?;
        let logits = TensorDesc::new(DType::F32, &[5, 10])?;
        self.run(&CrossEntropy::new(&logits, &TensorDesc::new(DType::I64, &[5])?)?)?;
        self.run(&Optimizer::adam().step(&logits, &logits)?)
    }

    fn for_tensor_cores(&mut self) -> Result<()> {
        let (padded, tf32) = (Conv::new().padding([1, 1]), Conv::new().allow_tf32(true));
        self.convolution(&padded, &image(DType::BF16, [3, 72, 13, 10], true)?, [40, 72, 3, 3])?;
        self.convolution(&padded.groups(8), &image(DType::F16, [2, 32, 9, 7], true)?, [32, 4, 3, 3])?;
        self.convolution(&tf32, &image(DType::F32, [3, 40, 6, 10], false)?, [24, 40, 1, 1])?;
        self.convolution(&tf32.clone().padding([1, 1]), &image(DType::F32, [20, 12, 31, 36], false)?, [20, 12, 3, 3])?;
        self.convolution(&tf32.clone().stride([2, 2]), &image(DType::F32, [2, 3, 21, 19], false)?, [20, 3, 3, 3])?;
        self.convolution(&tf32.stride([2, 2]), &image(DType::F32, [2, 12, 9, 8], true)?, [20, 12, 2, 2])?;
        for dtype in [DType::F64, DType::F32, DType::F16] {
            let matrix = TensorDesc::new(dtype, &[3, 296, 40])?;
            let transposed = matrix.permute(&[0, 2, 1])?;
            self.run(&MatMul::new(&matrix, &transposed)?.allow_tf32(true))?;
            self.run(&MatMul::new(&transposed, &matrix)?.allow_tf32(true))?;
        }
        // Several visits, a bias that passes through shared memory, and rows that TMA must not fetch.
        let (x, bias) = (TensorDesc::new(DType::BF16, &[2, 2, 296, 40])?, TensorDesc::new(DType::BF16, &[296, 296])?);
        let (lengths, statistics) = (TensorDesc::new(DType::I32, &[2])?, TensorDesc::new(DType::F32, &[2, 2, 296])?);
        for attention in [Attention::new().bias(&bias), Attention::new().lengths(Some(&lengths), Some(&lengths))] {
            self.run(&attention.forward(&x, &x, &x)?)?;
            self.run(&attention.backward(&x, &x, &x, &x, &x, &statistics)?)?;
        }
        for (dtype, is_packed) in [(DType::BF16, true), (DType::F32, false)] {
            let (x, norm) = (image(dtype, [3, 24, 19, 20], is_packed)?, Norm::group(4).scale(dtype).bias(dtype));
            self.run(&norm.training(&x)?)?;
            self.run(&norm.backward(&x, &x)?)?;
        }
        for (rnn, dtype, batch) in [
            (Rnn::new(RnnCell::Lstm, 5, 150).projection(37).allow_tf32(true), DType::F32, 3),
            (Rnn::new(RnnCell::Gru, 5, 301).direction(RnnDirection::Both), DType::F16, 70),
        ] {
            let x = TensorDesc::new(dtype, &[5, batch, 5])?;
            let training = rnn.training(&x)?;
            self.run(&training)?;
            self.run(&rnn.backward_data(&x, training.output())?)?;
        }
        Ok(())
    }

    fn elements(&mut self, x: &TensorDesc, other_layout: &TensorDesc) -> Result<()> {
        let small = TensorDesc::new(x.dtype(), &[1, x.sizes()[1], 1, 1])?;
        let indices = TensorDesc::new(DType::I32, &x.sizes()[..1])?;
        self.run(&Fill::new(x, 1.0)?)?;
        self.run(&Convert::new(x, other_layout)?)?;
        self.run(&Binary::new(BinaryFn::Add, x, &small, x)?)?;
        self.run(&Dropout::new(x, 0.5)?)?;
        self.run(&Gather::new(x, &indices, x)?.with_start()?)?;
        self.run(&Lrn::new(4).forward(x)?)?;
        self.run(&Lrn::new(4).backward(x, x)?)
    }

    fn sequences(&mut self) -> Result<()> {
        let (x, lengths) = (TensorDesc::new(DType::F32, &[3, 2, 5])?, TensorDesc::new(DType::I32, &[2])?);
        // The operands hold zeros, so only examples with no lengths take any steps.
        let stacked = Rnn::new(RnnCell::Gru, 5, 19).layers(2).direction(RnnDirection::Both).dropout(0.5);
        for rnn in
            [stacked, Rnn::new(RnnCell::Lstm, 5, 7).projection(3), Rnn::new(RnnCell::Tanh, 5, 3).lengths(&lengths)]
        {
            let training = rnn.training(&x)?;
            self.run(&training)?;
            self.run(&rnn.backward_data(&x, training.output())?)?;
        }
        self.run(&stacked.backward_weights(&x)?)?;
        self.run(&Rnn::new(RnnCell::GruResetFirst, 5, 7).inference(&x)?)?;
        self.run(&Ctc::new().concatenated(1).loss(&x, &lengths, &lengths, &lengths)?.with_gradient(&x)?)
    }

    fn folds(&mut self, x: &TensorDesc) -> Result<()> {
        let small = TensorDesc::new(x.dtype(), &[1, x.sizes()[1], 1, 1])?;
        let norm = BatchNorm::new().residual(x).activation(Activation::relu());
        self.run(&Reduce::new(Reduction::Sum, x, &small)?)?;
        self.run(&Dot::new(x, x, &small)?)?;
        self.run(&Reduce::new(Reduction::ArgMaximum, x, &small.with_dtype(DType::I32))?)?;
        self.run(&norm.training(x)?.with_running_statistics())?;
        self.run(&norm.inference(x)?)?;
        self.run(&norm.backward(x, x)?)?;
        self.run(&Softmax::over([0, 2, 3]).forward(x)?)?;
        self.run(&Softmax::over([2, 3]).backward(x, x)?)
    }

    /// Tables would hold only zeros, which leave nothing to do, but for those of pages.
    fn attention(&mut self, dtype: DType, queries: usize, width: usize) -> Result<()> {
        let (q, k) = (TensorDesc::new(dtype, &[1, 2, queries, width])?, TensorDesc::new(dtype, &[1, 1, 70, width])?);
        let (bias, seed) = (TensorDesc::new(dtype, &[queries, 70])?, TensorDesc::new(DType::I64, &[])?);
        let statistics = TensorDesc::new(DType::F32, &q.sizes()[..3])?;
        let attention = Attention::new().causal(Diagonal::BottomRight).bias(&bias).dropout(&seed, &seed);
        self.run(&attention.forward(&q, &k, &k)?.with_statistics(&statistics)?)?;
        self.run(&attention.backward(&q, &k, &k, &q, &q, &statistics)?.with_bias_gradient(&bias)?)?;
        let (pages, one) = (TensorDesc::new(DType::I32, &[1, 2])?, TensorDesc::new(dtype, &[1, 2, 1, width])?);
        self.run(&Attention::new().paged(Some(&pages), Some(&pages), 101).forward(&one, &k, &k)?)
    }

    fn norms(&mut self, x: &TensorDesc) -> Result<()> {
        for norm in [Norm::layer([1]), Norm::rms([2, 3]), Norm::group(2)] {
            let norm = norm.scale(x.dtype()).bias(DType::F32).residual(x);
            self.run(&norm.training(x)?.with_sum(x)?)?;
            self.run(&norm.backward(x, x)?)?;
        }
        Ok(())
    }

    fn resampling(&mut self, x: &TensorDesc) -> Result<()> {
        for resize in [Resize::linear(), Resize::cubic(-0.5).antialias(true).exclude_outside(true)] {
            let forward = resize.forward(x, [3, 13])?;
            self.run(&forward)?;
            self.run(&resize.backward(x, forward.output())?)?;
        }
        let affine = AffineGrid::new(&TensorDesc::new(x.dtype(), &[x.sizes()[0], 2, 3])?, [5, 9], true)?;
        let (sampler, grid) = (GridSample::new(), affine.output());
        let forward = sampler.forward(x, grid)?;
        self.run(&affine)?;
        self.run(&AffineGridBackward::new(grid, true)?)?;
        self.run(&forward)?;
        self.run(&sampler.backward(x, grid, forward.output())?)
    }

    fn pools(&mut self, x: &TensorDesc) -> Result<()> {
        let overlapping = Pool::max([3, 3]).stride([2, 2]).padding([1, 1]);
        let indexed = overlapping.with_indices(x)?;
        self.run(&indexed)?;
        self.run(&overlapping.unpool(indexed.output(), indexed.indices(), x)?)?;
        self.run(&overlapping.select(x, indexed.indices())?)?;
        for pool in [overlapping, Pool::max([2, 2]), Pool::average([3, 3]).stride([1, 1]), Pool::global_average()] {
            let forward = pool.forward(x)?;
            self.run(&forward)?;
            self.run(&pool.backward(x, forward.output())?)?;
        }
        Ok(())
    }

    fn convolution<const N: usize>(&mut self, conv: &Conv, x: &TensorDesc, filter: [usize; N]) -> Result<()> {
        let w = TensorDesc::new(x.dtype(), &filter)?;
        let y = *conv.forward(x, &w)?.output();
        let epilogue = Epilogue::new().bias(&TensorDesc::new(x.dtype(), &filter[..1])?).residual(&y);
        self.run(&conv.fused(x, &w, &epilogue.activation(Activation::silu()))?)?;
        self.run(&conv.backward_data(&y, &w, x)?)?;
        self.run(&conv.backward_filter(x, &y, &w)?)
    }
}

fn image(dtype: DType, sizes: [usize; 4], is_channels_last: bool) -> Result<TensorDesc> {
    TensorDesc::new(dtype, &sizes).map(|desc| if is_channels_last { desc.channels_last() } else { desc })
}
