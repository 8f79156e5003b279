//! Whatever the sizes, strides and settings, safe calls give an error or stay within their tensors.

use kernite::op::{
    Activation, BatchNorm, Binary, BinaryFn, Conv, Convert, Lrn, MatMul, Operation, Pool, Reduce, Reduction, Softmax,
    Upsample, UpsampleBackward,
};
use kernite::op::{GridPadding, GridSample, Norm, Resize, Rounding};
use kernite::{DType, Device, DeviceKind, Plan, PlanOptions, Result, TensorDesc, View, ViewMut};
use testkit::{DTYPES, Random, devices, fuzz};

/// Larger problems are only planned.
const MOST_ELEMENTS: usize = 1 << 14;
const FENCE: usize = 64;
const WILDNESS: f64 = 0.06;

struct Case<'a> {
    random: &'a mut Random,
    dtype: DType,
    device: &'static Device,
}

impl Case<'_> {
    fn numbers(&mut self, count: usize, usual: std::ops::RangeInclusive<usize>) -> Vec<usize> {
        (0..count).map(|_| self.random.wild(usual.clone(), WILDNESS)).collect()
    }

    /// `sizes` in any layout, which may overlap itself.
    fn tensor(&mut self, sizes: &[usize]) -> Result<TensorDesc> {
        let packed = TensorDesc::new(self.dtype, sizes)?;
        match self.random.size(0..=3) {
            0 => TensorDesc::strided(self.dtype, sizes, &self.numbers(sizes.len(), 0..=40)),
            1 => Ok(packed.channels_last()),
            _ => Ok(packed),
        }
    }

    fn any_tensor(&mut self, rank: usize) -> Result<TensorDesc> {
        let sizes = self.numbers(rank, 1..=9);
        self.tensor(&sizes)
    }

    /// Plans with every engine, and runs small f32 problems on the CPU, on ones that are fenced with NaN.
    fn run<O: Operation, const N: usize>(
        &self,
        operation: &O,
        (inputs, output): ([&TensorDesc; N], &TensorDesc),
        run: impl Fn(&Plan<O>, [View<'_>; N], ViewMut<'_>) -> Result<()>,
    ) -> Result<()> {
        let is_small = inputs.iter().chain([&output]).all(|desc| desc.len().max(desc.span()) <= MOST_ELEMENTS);
        let candidates = self.device.candidates(operation, &PlanOptions::new());
        if !is_small || self.dtype != DType::F32 || self.device.kind() != DeviceKind::Cpu {
            return Ok(());
        }
        let fenced =
            |desc: &TensorDesc| [vec![f32::NAN; FENCE], vec![1.0; desc.span()], vec![f32::NAN; FENCE]].concat();
        let data = inputs.map(fenced);
        let views = std::array::from_fn(|at| View::from_slice(inputs[at], &data[at][FENCE..]).unwrap());
        for candidate in candidates.iter().filter(|candidate| candidate.refusal().is_none()) {
            let plan = self.device.plan_with(operation, &PlanOptions::new().engine(candidate.engine())).unwrap();
            let (mut out, inside) = (fenced(output), FENCE..FENCE + output.span());
            let outcome = run(&plan, views, ViewMut::from_slice(output, &mut out[inside.clone()]).unwrap());
            outcome.unwrap_or_else(|error| panic!("{plan:?} failed for {operation}: {error}"));
            let stray = out.iter().enumerate().find(|(at, value)| value.is_nan() == inside.contains(at));
            assert_eq!(stray, None, "{plan:?} for {operation}");
        }
        Ok(())
    }

    fn convolution(&mut self) -> Result<()> {
        let (rank, groups) = (self.random.size(1..=3), self.random.wild(1..=3, WILDNESS));
        let (mut x, mut w) = (self.numbers(rank + 2, 1..=9), self.numbers(rank + 2, 1..=3));
        (x[1], w[0]) = (w[1].wrapping_mul(groups), w[0].wrapping_mul(groups));
        let [stride, dilation] = [(); 2].map(|()| self.numbers(rank, 1..=2));
        let [before, after] = [(); 2].map(|()| self.numbers(rank, 0..=2));
        let conv = Conv::new().groups(groups).stride(stride).dilation(dilation).uneven_padding(before, after);
        let (x, w) = (self.tensor(&x)?, self.tensor(&w)?);
        let forward = conv.forward(&x, &w)?;
        let y = self.tensor(forward.output().sizes())?;
        match self.random.size(0..=3) {
            0 => self.run(&forward.with_output(&y)?, ([&x, &w], &y), |plan, [x, w], y| plan.run(x, w, y)),
            1 => self.run(&conv.backward_data(&y, &w, &x)?, ([&y, &w], &x), |plan, [y, w], x| plan.run(y, w, x)),
            2 => self.run(&conv.backward_filter(&x, &y, &w)?, ([&x, &y], &w), |plan, [x, y], w| plan.run(x, y, w)),
            _ => {
                let back = conv.transposed(&y, &w, self.numbers(rank, 0..=0))?;
                self.run(&back, ([&y, &w], back.output()), |plan, [y, w], x| plan.run(y, w, x))
            }
        }
    }

    fn pooling(&mut self) -> Result<()> {
        let rank = self.random.size(1..=3);
        let (x, window) = (self.any_tensor(rank + 2)?, self.numbers(rank, 2..=3));
        let pool = if self.random.chance(0.5) { Pool::max(window) } else { Pool::average(window) };
        let pool = pool.stride(self.numbers(rank, 1..=3)).padding(self.numbers(rank, 0..=1));
        let pool = pool.ceil_mode(self.random.chance(0.5)).count_padding(self.random.chance(0.5));
        let forward = pool.forward(&x)?;
        self.run(&forward, ([&x], forward.output()), |plan, [x], y| plan.run(x, y))?;
        let dy = self.tensor(forward.output().sizes())?;
        let backward = pool.backward(&x, &dy)?;
        self.run(&backward, ([&x, &dy], backward.output()), |plan, [x, dy], dx| plan.run(x, dy, dx))
    }

    fn product(&mut self) -> Result<()> {
        let [batch, m, n, k] = [(); 4].map(|()| self.random.wild(1..=20, WILDNESS));
        let (a, b, c) = (self.tensor(&[batch, m, k])?, self.tensor(&[k, n])?, self.tensor(&[batch, m, n])?);
        self.run(&MatMul::new(&a, &b)?.with_output(&c)?, ([&a, &b], &c), |plan, [a, b], c| plan.run(a, b, c))
    }

    fn norm(&mut self) -> Result<()> {
        let rank = self.random.size(1..=5);
        let (x, groups, axes) = (self.any_tensor(rank)?, self.random.wild(1..=3, WILDNESS), self.numbers(2, 0..=rank));
        let norm =
            self.random.pick(&[Norm::layer(&axes), Norm::rms(&axes[..1]), Norm::group(groups), Norm::instance()]);
        let (other, y, saved) = (self.tensor(x.sizes())?, self.tensor(x.sizes())?, norm.statistics(&x)?);
        self.device.candidates(&norm.clone().scale(self.dtype).backward(&x, &other)?, &PlanOptions::new());
        self.run(
            &norm.backward(&x, &other)?.with_output(&y)?,
            ([&x, &other, &saved], &y),
            |plan, [x, dy, saved], dx| plan.run((x, dy), None, (saved, saved), dx, (None, None)),
        )?;
        self.run(&norm.residual(&other).forward(&x)?.with_output(&y)?, ([&x, &other], &y), |plan, [x, other], y| {
            plan.run(x, Some(other), (None, None), y, None, None)
        })
    }

    fn resizing(&mut self) -> Result<()> {
        let rank = self.random.size(1..=3);
        let (x, sizes) = (self.any_tensor(rank + 2)?, self.numbers(rank, 1..=9));
        let mut resize = self.random.pick(&[Resize::nearest(Rounding::Up), Resize::linear(), Resize::cubic(-3.0)]);
        if self.random.chance(0.5) {
            let mut any = || self.random.real(-2.0, 2.0) * self.random.pick(&[0.0, 1.0, 1.0, 1.0, 1.0, 1e7, 1e300]);
            resize = resize.coordinates(Vec::from_iter((0..rank).map(|_| (any(), any()))));
        }
        let resize = resize.antialias(self.random.chance(0.5)).exclude_outside(self.random.chance(0.5));
        let (forward, y) = (resize.forward(&x, &sizes)?, self.tensor(&[&x.sizes()[..2], &sizes].concat())?);
        let backward = resize.backward(&x, &y)?;
        self.run(&forward, ([&x], forward.output()), |plan, [x], y| plan.run(x, y))?;
        self.run(&backward, ([&y], backward.output()), |plan, [dy], dx| plan.run(dy, dx))
    }

    fn sampling(&mut self) -> Result<()> {
        let (x, sides) = (self.any_tensor(4)?, self.numbers(2, 0..=9));
        let grid = self.tensor(&[x.sizes()[0], sides[0], sides[1], 2])?;
        let sampler = GridSample::new().padding(self.random.pick(&[GridPadding::Zeros, GridPadding::Reflection]));
        let forward = sampler.forward(&x, &grid)?;
        self.run(&forward, ([&x, &grid], forward.output()), |plan, [x, grid], y| plan.run(x, grid, y))?;
        let dy = self.tensor(forward.output().sizes())?;
        let backward = sampler.backward(&x, &grid, &dy)?.without_grid_gradient();
        self.run(&backward, ([&x, &grid, &dy], backward.output()), |plan, [x, grid, dy], dx| {
            plan.run(x, grid, dy, dx, None)
        })
    }

    fn elements(&mut self) -> Result<()> {
        let rank = self.random.size(0..=5);
        let x = self.any_tensor(rank)?;
        let folded = Vec::from_iter(x.sizes().iter().map(|&size| self.random.pick(&[size, 1])));
        let (y, small) = (self.tensor(x.sizes())?, self.tensor(&folded)?);
        macro_rules! unary {
            ($operation:expr) => {{
                let operation = $operation?;
                self.run(&operation, ([&x], operation.output()), |plan, [x], y| plan.run(x, y))
            }};
        }
        match self.random.size(0..=8) {
            0 => unary!(Convert::new(&x, &y)),
            1 => unary!(Activation::mish().forward(&x)?.with_output(&y)),
            2 => unary!(Lrn::new(self.random.wild(1..=6, 0.2)).forward(&x)?.with_output(&y)),
            3 => unary!(Softmax::over(self.numbers(2, 0..=rank)).forward(&x)?.with_output(&y)),
            4 => unary!(Reduce::new(self.random.pick(&[Reduction::Sum, Reduction::Maximum]), &x, &small)),
            5 => unary!(Upsample::new(&x, self.numbers(rank.saturating_sub(2), 1..=3))),
            6 => unary!(UpsampleBackward::new(&x, self.numbers(rank.saturating_sub(2), 1..=2))),
            7 => {
                let sum = Binary::new(BinaryFn::Add, &x, &small, &y)?;
                self.run(&sum, ([&x, &small], &y), |plan, [a, b], out| plan.run(a, b, out))
            }
            _ => {
                let norm = BatchNorm::new().per_activation(self.random.chance(0.3));
                let (each, training) = (norm.parameters(&x)?, norm.training(&x)?.without_saved_statistics());
                self.run(&training.with_output(&y)?, ([&x, &each], &y), |plan, [x, each], y| {
                    plan.run(x, each, each, None, y, None, None)
                })
            }
        }
    }
}

#[test]
fn fuzz_operations() {
    fuzz("operations", 5000, |random| {
        let dtype = if random.chance(0.8) { DType::F32 } else { random.pick(&DTYPES) };
        let device = &devices()[random.size(0..=devices().len() - 1)];
        let builders = [Case::convolution, Case::convolution, Case::pooling, Case::product, Case::elements];
        let build = random.pick(&builders);
        build(&mut Case { random, dtype, device }).is_ok()
    });
}

#[test]
fn fuzz_norms_and_resampling() {
    fuzz("norms and resampling", 2000, |random| {
        let device = &devices()[random.size(0..=devices().len() - 1)];
        let builders = [Case::norm, Case::resizing, Case::sampling];
        let build = builders[random.size(0..=2)];
        build(&mut Case { random, dtype: DType::F32, device }).is_ok()
    });
}

#[test]
fn fuzz_views() {
    let data = Vec::from_iter(0..1000);
    fuzz("views", 50_000, |random| {
        let rank = random.size(0..=4);
        let mut numbers = |count: usize, most: usize| Vec::from_iter((0..count).map(|_| random.wild(0..=most, 0.05)));
        let mut part = || {
            let desc = TensorDesc::strided(DType::I32, &numbers(rank, 6), &numbers(rank, 60))?;
            let view = View::from_slice(&TensorDesc::new(DType::I32, &[500])?, &data)?;
            let view = view.part(&desc, numbers(1, 200)[0])?;
            match numbers(3, 3)[..] {
                [axis, start, len @ (1 | 2)] => view.narrow(axis, start, len),
                [0, ..] => view.permute(&numbers(rank, rank)),
                [1, first, _] => view.reshape(&[first, desc.len() / first.max(1)]),
                _ => view.part(&desc.broadcast_to(&[&numbers(1, 3), desc.sizes()].concat())?, 0),
            }
        };
        let Ok(view) = part() else { return false };
        assert!(view.desc().span() <= 500, "{view:?}");
        if view.desc().len() <= MOST_ELEMENTS {
            assert!(view.to_vec::<i32>().unwrap().iter().all(|&value| value < 500), "{view:?}");
        }
        true
    });
}
