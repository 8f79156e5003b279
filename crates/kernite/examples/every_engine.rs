//! Runs every engine of a device on small, ragged problems, for a tool that looks for races and stray accesses.
//!
//! Each operand is an allocation of its exact size. The arguments are the device, and optionally a part of the names
//! of the engines to run.
//!
//! ```sh
//! cargo build --release -p kernite --example every_engine
//! compute-sanitizer --tool racecheck target/release/examples/every_engine cuda
//! OCL_ICD_VENDORS=/usr/lib/oclgrind/liboclgrind-rt-icd.so OCLGRIND_DATA_RACES=1 OCLGRIND_UNIFORM_WRITES=1 \
//!     target/release/examples/every_engine opencl
//! ```

use kernite::op::{
    Activation, BatchNorm, Binary, BinaryFn, Conv, Convert, CrossEntropy, Dropout, Epilogue, Fill, Gather, Lrn,
    Operation, Optimizer, Pool, Reduce, Reduction, Softmax,
};
use kernite::{DType, Device, PlanOptions, Result, TensorDesc};

struct Sample {
    device: Device,
    only: String,
}

impl Sample {
    fn run(&self, operation: &impl Operation) -> Result<()> {
        for candidate in self.device.candidates(operation, &PlanOptions::new()) {
            if candidate.refusal().is_none() && candidate.engine().contains(&self.only) {
                println!("{}: {operation}", candidate.engine());
                self.device.plan_with(operation, &PlanOptions::new().engine(candidate.engine()))?.measure()?;
            }
        }
        Ok(())
    }

    fn elements(&self, x: &TensorDesc, other_layout: &TensorDesc) -> Result<()> {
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

    fn folds(&self, x: &TensorDesc) -> Result<()> {
        let small = TensorDesc::new(x.dtype(), &[1, x.sizes()[1], 1, 1])?;
        let norm = BatchNorm::new().residual(x).activation(Activation::relu());
        self.run(&Reduce::new(Reduction::Sum, x, &small)?)?;
        self.run(&Reduce::new(Reduction::ArgMaximum, x, &small.with_dtype(DType::I32))?)?;
        self.run(&norm.training(x)?.with_running_statistics())?;
        self.run(&norm.inference(x)?)?;
        self.run(&norm.backward(x, x)?)?;
        self.run(&Softmax::over([0, 2, 3]).forward(x)?)?;
        self.run(&Softmax::over([2, 3]).backward(x, x)?)
    }

    fn pools(&self, x: &TensorDesc) -> Result<()> {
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

    fn convolution(&self, conv: &Conv, x: &TensorDesc, filter: [usize; 4]) -> Result<()> {
        let w = TensorDesc::new(x.dtype(), &filter)?;
        let y = *conv.forward(x, &w)?.output();
        let epilogue = Epilogue::new().bias(&TensorDesc::new(x.dtype(), &filter[..1])?).residual(&y);
        self.run(&conv.fused(x, &w, &epilogue)?)?;
        self.run(&conv.backward_data(&y, &w, x)?)?;
        self.run(&conv.backward_filter(x, &y, &w)?)
    }
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let device = Device::open(&arguments.next().unwrap_or("auto".into()))?;
    let sample = Sample { device, only: arguments.next().unwrap_or_default() };
    for (dtype, is_packed) in [(DType::F16, true), (DType::F32, false)] {
        let image = |sizes: [usize; 4], is_packed: bool| {
            TensorDesc::new(dtype, &sizes).map(|desc| if is_packed { desc.channels_last() } else { desc })
        };
        let x = image([2, 8, 7, 6], is_packed)?;
        sample.elements(&x, &image([2, 8, 7, 6], !is_packed)?)?;
        sample.pools(&x)?;
        sample.folds(&image(if is_packed { [3, 8, 19, 19] } else { [3, 2, 27, 27] }, is_packed)?)?;
        sample.convolution(&Conv::new().padding([1, 1]), &x, [8, 8, 3, 3])?;
        sample.convolution(&Conv::new().groups(8).stride([2, 2]).padding([1, 1]), &x, [8, 1, 3, 3])?;
        sample.convolution(&Conv::new().groups(8).padding([3, 3]), &x, [8, 1, 7, 7])?;
    }
    let logits = TensorDesc::new(DType::F32, &[5, 10])?;
    sample.run(&CrossEntropy::new(&logits, &TensorDesc::new(DType::I64, &[5])?)?)?;
    sample.run(&Optimizer::adam().step(&logits, &logits)?)
}
