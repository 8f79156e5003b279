//! Timing each algorithm on one problem, and holding its result to f64.

use std::time::Duration;

use kernite::op::{ConvBackwardData, ConvBackwardFilter, ConvForward, Operation};
use kernite::{Algorithm, Candidate, DType, Device, Plan, PlanOptions, Tensor, TensorDesc, View, ViewMut, bf16, f16};

use super::problem::Problem;

pub struct Row {
    pub algorithm: Algorithm,
    /// What was measured, or why nothing was.
    pub outcome: Result<Measured, String>,
}

pub struct Measured {
    pub engine: String,
    /// Whether the cost model ranks it first.
    pub is_default: bool,
    pub time: Duration,
    pub estimate: Duration,
    pub workspace: usize,
    /// The largest difference from f64, over the largest value.
    pub error: f64,
}

/// One row for the first engine of each family, or for every engine.
pub fn rows(device: &Device, problem: &Problem, every_engine: bool) -> crate::Result<Vec<Row>> {
    let (conv, [x, w, y]) = (problem.conv(), problem.tensors()?);
    // On the host, each element is held as an f64 about three times.
    let (needed, memory) = (24 * (x.len() + w.len() + y.len()) as u128, Device::open("cpu")?.memory());
    if let Some(memory) = memory.filter(|&memory| needed > memory as u128) {
        return Err(format!("checking this problem takes about {needed} bytes, but the host has {memory}").into());
    }
    match problem.pass {
        "fwd" => Pass {
            descs: [x, w, y],
            make: &|[x, w, y]| conv.forward(x, w)?.with_output(y),
            run: Plan::<ConvForward>::run,
        }
        .rows(device, every_engine),
        "dgrad" => Pass {
            descs: [y, w, x],
            make: &|[y, w, x]| conv.backward_data(y, w, x),
            run: Plan::<ConvBackwardData>::run,
        }
        .rows(device, every_engine),
        _ => Pass {
            descs: [x, y, w],
            make: &|[x, y, w]| conv.backward_filter(x, y, w),
            run: Plan::<ConvBackwardFilter>::run,
        }
        .rows(device, every_engine),
    }
}

struct Pass<'a, O> {
    /// The two inputs and the output.
    descs: [TensorDesc; 3],
    make: &'a dyn Fn(&[TensorDesc; 3]) -> kernite::Result<O>,
    run: fn(&Plan<O>, View<'_>, View<'_>, ViewMut<'_>) -> kernite::Result<()>,
}

impl<O: Operation> Pass<'_, O> {
    fn rows(&self, device: &Device, every_engine: bool) -> crate::Result<Vec<Row>> {
        let operation = (self.make)(&self.descs)?;
        let inputs = [upload(device, &self.descs[0], noise(1))?, upload(device, &self.descs[1], noise(2))?];
        // Some OpenCL devices have no f64.
        let right = self.in_f64(device, &inputs).or_else(|_| self.in_f64(&Device::open("cpu")?, &inputs))?;
        let largest = right.iter().fold(f64::MIN_POSITIVE, |most, value| most.max(value.abs()));
        let candidates = device.candidates(&operation, &PlanOptions::new());
        let measure = |candidate: &Candidate| -> kernite::Result<Measured> {
            let plan = device.plan_with(&operation, &PlanOptions::new().engine(candidate.engine()))?;
            let got = self.result(&plan, &inputs)?;
            let worst = got.iter().zip(&right).map(|(got, right)| (got - right).abs()).max_by(f64::total_cmp);
            Ok(Measured {
                engine: plan.engine().into(),
                is_default: plan.engine() == candidates[0].engine(),
                time: plan.measure()?,
                estimate: candidate.estimate().unwrap_or_default(),
                workspace: plan.workspace_size(),
                error: worst.unwrap_or(0.0) / largest,
            })
        };

        let mut rows = Vec::new();
        for &algorithm in Algorithm::ALL {
            let family = candidates.iter().filter(|candidate| candidate.algorithm() == Some(algorithm));
            let (willing, others): (Vec<_>, Vec<_>) = family.partition(|candidate| candidate.refusal().is_none());
            for candidate in willing.iter().take(if every_engine { usize::MAX } else { 1 }) {
                rows.push(Row { algorithm, outcome: measure(candidate).map_err(|error| error.to_string()) });
            }
            if willing.is_empty() {
                let reason = others.first().and_then(|other| other.refusal()).unwrap_or("has no engine for this here");
                rows.push(Row { algorithm, outcome: Err(reason.into()) });
            }
        }
        Ok(rows)
    }

    fn in_f64(&self, device: &Device, [a, b]: &[Tensor; 2]) -> kernite::Result<Vec<f64>> {
        let descs = self.descs.map(|desc| desc.with_dtype(DType::F64));
        let plan = device.plan_with(&(self.make)(&descs)?, &PlanOptions::new().algorithm(Algorithm::ImplicitGemm))?;
        let widened = |desc, tensor| Tensor::from_slice(device, desc, &download(tensor)?);
        self.result(&plan, &[widened(&descs[0], a)?, widened(&descs[1], b)?])
    }

    fn result(&self, plan: &Plan<O>, [a, b]: &[Tensor; 2]) -> kernite::Result<Vec<f64>> {
        let mut out = Tensor::zeros(plan.device(), &self.descs[2].with_dtype(a.desc().dtype()))?;
        (self.run)(plan, a.view(), b.view(), out.view_mut())?;
        download(&out)
    }
}

/// Numbers from -1 to 1, the same on every run.
fn noise(seed: u64) -> impl Iterator<Item = f64> {
    let next = move |state: &u64| Some(state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(2 * seed + 1));
    std::iter::successors(next(&seed), next).map(|state| state as i64 as f64 / 2f64.powi(63))
}

fn upload(device: &Device, desc: &TensorDesc, values: impl Iterator<Item = f64>) -> kernite::Result<Tensor> {
    let values = values.take(desc.len());
    match desc.dtype() {
        DType::F64 => Tensor::from_slice(device, desc, &Vec::from_iter(values)),
        DType::F16 => Tensor::from_slice(device, desc, &Vec::from_iter(values.map(f16::from_f64))),
        DType::BF16 => Tensor::from_slice(device, desc, &Vec::from_iter(values.map(bf16::from_f64))),
        _ => Tensor::from_slice(device, desc, &Vec::from_iter(values.map(|value| value as f32))),
    }
}

fn download(tensor: &Tensor) -> kernite::Result<Vec<f64>> {
    Ok(match tensor.desc().dtype() {
        DType::F64 => tensor.to_vec()?,
        DType::F16 => tensor.to_vec::<f16>()?.into_iter().map(f64::from).collect(),
        DType::BF16 => tensor.to_vec::<bf16>()?.into_iter().map(f64::from).collect(),
        _ => tensor.to_vec::<f32>()?.into_iter().map(f64::from).collect(),
    })
}
