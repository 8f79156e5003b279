//! The launches that reductions, batch norm and softmax share: see `kernels/fold.h`.

pub(super) mod resident;

use super::walk::{Fit, THREADS, Walk, dividing};
use super::{Bid, Context, require};
use crate::gpu::capabilities::Level;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::nest::Axes;
use crate::{DType, TensorDesc};

/// The most that a kernel's `State` takes.
const STATE_BYTES: usize = 24;

/// A thread's wait for one batch of loads.
const ROUND_SECONDS: f64 = 0.7e-6;

const BLOCKS_PER_UNIT: usize = 4;

/// The blocks of `threads` that the device runs at a time.
fn in_progress(context: Context<'_>, threads: usize) -> usize {
    context.device.units * BLOCKS_PER_UNIT * THREADS / threads
}

pub(super) struct Fold {
    /// The kernel with its own arguments.
    pub launch: KernelLaunch,
    /// The tensors that are moved in vectors. The first sets the order.
    pub streamed: Vec<(&'static str, TensorDesc)>,
    /// Those of an epilogue, which may also repeat along a vector.
    pub inputs: Vec<(&'static str, TensorDesc)>,
    /// Tensors that need only an offset, and a stride `name_lane` between the lanes of a vector.
    pub others: Vec<(&'static str, TensorDesc)>,
    pub reduced: Axes,
    /// How many of the streamed tensors the gathering step reads, and the applying step moves. Either may be 0.
    pub gathered: usize,
    pub applied: usize,
}

#[derive(Clone, Copy)]
struct Steps {
    gathers: bool,
    finishes: bool,
    applies: bool,
}

/// How threads and blocks share the work.
#[derive(Clone)]
struct Shape {
    fit: Fit,
    kept: Walk,
    reduced: Walk,
    reduced_count: usize,
    lane_steps: Vec<usize>,
    kept_is_inner: bool,
    lanes: usize,
    batch: usize,
    threads: usize,
    acrosses: usize,
    alongs: usize,
    splits: usize,
}

impl Shape {
    fn states(&self) -> usize {
        if self.kept_is_inner { self.lanes } else { 1 }
    }

    fn groups(&self) -> usize {
        self.kept.len().div_ceil(self.acrosses)
    }

    fn rounds(&self) -> usize {
        self.reduced_count.div_ceil(self.splits * self.alongs * self.batch)
    }

    /// Stands the threads so that `run` of them, if there is work for so many, read neighbouring memory.
    fn arranged(self, run: usize) -> Self {
        let (kept, wanted) = (self.kept.len(), self.reduced_count.div_ceil(self.batch));
        let alongs = if self.kept_is_inner {
            let acrosses = kept.div_ceil((kept / run).max(1)).min(self.threads);
            wanted.min(self.threads / acrosses)
        } else {
            wanted.max(self.reduced_count.min(run / 4)).next_power_of_two().min(self.threads)
        };
        let acrosses = kept.div_ceil(kept.div_ceil(self.threads / alongs));
        Self { acrosses, alongs, ..self }
    }

    fn split(self, context: Context<'_>) -> Self {
        let most = (in_progress(context, self.threads) / self.groups()).max(1);
        // Long rows are split even when there are many, so that the last wave of blocks is a short one.
        let most = most.max(self.rounds() / 64);
        Self { splits: self.rounds().div_ceil(self.rounds().div_ceil(most)), ..self }
    }

    fn seconds(&self, context: Context<'_>, bytes: usize) -> f64 {
        let (slots, blocks) = (in_progress(context, self.threads), self.groups() * self.splits);
        let (waves, idle) = (blocks.div_ceil(slots), slots as f64 / blocks as f64);
        let starved = (0.75 * idle).sqrt().max(idle / 8.0).max(1.0);
        let waits = (waves * self.rounds()) as f64 * ROUND_SECONDS;
        let moving = self.fit.seconds(context.device, bytes) * starved;
        moving.max(waits) + 0.1 * moving.min(waits)
    }
}

impl Fold {
    pub fn bids(&self, name: &str, context: Context<'_>) -> Vec<Bid> {
        vec![
            Bid::new(name, Ok(self.whole(context, Fit::Loose))),
            Bid::new(format!("{name}-vector"), Ok(self.whole(context, Fit::Tight))),
            Bid::new(format!("{name}-split"), self.split(context)),
        ]
    }

    fn tensors(&self) -> Vec<(&'static str, TensorDesc)> {
        [&self.streamed[..], &self.inputs, &self.others].concat()
    }

    fn bytes(&self) -> usize {
        let (_, desc) = &self.streamed[0];
        desc.len() * desc.dtype().size()
    }

    fn shape(&self, context: Context<'_>, fit: Fit, may_be_large: bool) -> Shape {
        let tensors = self.tensors();
        let (kept, reduced) = (Walk::new(&tensors, self.reduced.others()), Walk::new(&tensors, self.reduced));
        let kept_is_inner = reduced.len() == 1 || (kept.len() > 1 && kept.steps()[0] < reduced.steps()[0]);
        let (inner, outer) = if kept_is_inner { (kept, reduced) } else { (reduced, kept) };
        let dtype = self.streamed[0].1.dtype();
        let widths = |tensor| dividing(inner.lanes(tensor, fit.lanes(context, dtype)), outer.strides(tensor));
        let (lane_steps, first_input) = (inner.steps(), self.streamed.len());
        let moving_inputs = (first_input..first_input + self.inputs.len()).filter(|&input| lane_steps[input] != 0);
        let lanes = (0..first_input).chain(moving_inputs).map(widths).min().unwrap_or(1);
        let inner = inner.in_vectors(lanes);
        let (kept, reduced) = if kept_is_inner { (inner, outer) } else { (outer, inner) };

        // Few large blocks keep the rows in progress in the cache between the two passes.
        let row_bytes = reduced.len() * lanes * dtype.size() * self.gathered;
        let is_cached = |&threads: &usize| in_progress(context, threads) * row_bytes < context.device.l2_bytes * 3 / 5;
        let is_large = may_be_large && !kept_is_inner && reduced.len() >= 2048 && context.device.level >= Level::Cuda;
        let threads = if is_large { [THREADS, 512].into_iter().find(is_cached).unwrap_or(1024) } else { THREADS };
        let threads = context.device.threads(threads);
        let is_wide = lanes * dtype.size() > 8;
        let batch = if is_wide { 4 } else { 8 } / if is_large { self.gathered.clamp(1, 2) } else { 1 };
        let (reduced_count, acrosses, alongs, splits) = (reduced.len(), 1, 1, 1);
        let shape = Shape {
            fit,
            kept,
            reduced,
            reduced_count,
            lane_steps,
            kept_is_inner,
            lanes,
            batch,
            threads,
            acrosses,
            alongs,
            splits,
        };
        shape.arranged(if is_wide { 16 } else { 32 })
    }

    /// One launch, in which a block has all of its kept points to itself unless nothing is gathered.
    fn whole(&self, context: Context<'_>, fit: Fit) -> Recipe {
        let (gathers, applies) = (self.gathered > 0, self.applied > 0);
        let shape = self.shape(context, fit, fit == Fit::Tight && gathers && applies);
        let shape = if gathers { shape } else { shape.split(context) };
        let resident = in_progress(context, shape.threads).min(shape.groups());
        let unfinished = self.bytes() * self.gathered / shape.groups() * resident;
        let is_cached = applies && unfinished < context.device.l2_bytes * 2 / 3;
        let gathering = self.bytes() * self.gathered / if is_cached { 3 } else { 1 };
        let passes = [gathering, self.bytes() * self.applied].into_iter().filter(|&bytes| bytes > 0);
        let seconds = passes.map(|bytes| shape.seconds(context, bytes)).sum();
        Recipe::single(self.step(&shape, Steps { gathers, finishes: gathers, applies }), seconds)
    }

    fn split(&self, context: Context<'_>) -> Result<Recipe, String> {
        let shape = self.shape(context, Fit::Tight, false).split(context);
        require!(self.gathered > 0 && shape.splits > 1, "has too little to fold for each result");
        let kept = Walk::new(&self.tensors(), self.reduced.others());
        let mut recipe = Recipe::default();
        let partial_bytes = shape.splits * kept.len() * STATE_BYTES;
        let (partials, totals) = (recipe.workspace(partial_bytes), recipe.workspace(kept.len() * STATE_BYTES));
        let finish = Shape {
            kept,
            reduced_count: shape.splits,
            kept_is_inner: true,
            lanes: 1,
            batch: 8,
            splits: 1,
            ..shape.clone()
        };
        let finish = finish.arranged(4);

        let steps = [
            (&shape, self.bytes() * self.gathered, Steps { gathers: true, finishes: false, applies: false }),
            (&finish, partial_bytes / 2, Steps { gathers: false, finishes: true, applies: false }),
            (&shape, self.bytes() * self.applied, Steps { gathers: false, finishes: false, applies: true }),
        ];
        for (shape, bytes, steps) in steps.into_iter().filter(|&(_, bytes, _)| bytes > 0) {
            let launch = self.step(shape, steps).output("partials", DType::U8, partials);
            recipe.run.push(launch.output("totals", DType::U8, totals), shape.seconds(context, bytes));
        }
        Ok(recipe)
    }

    fn step(&self, shape: &Shape, Steps { gathers, finishes, applies }: Steps) -> KernelLaunch {
        let mut launch = self.launch.clone();
        let mut steps = shape.lane_steps[self.streamed.len()..].iter();
        for ((name, _), &step) in self.inputs.iter().zip(&mut steps) {
            launch = launch.reads(name, shape.lanes, step, &[]);
        }
        for ((name, _), &step) in self.others.iter().zip(steps) {
            launch = launch.index(format!("{name}_lane"), step);
        }
        launch
            .header(include_str!("../../kernels/fold.h"))
            .flag("GATHERS", gathers)
            .flag("FINISHES", finishes)
            .flag("APPLIES", applies)
            .flag("HAS_STATES", self.gathered > 0)
            .define("LANES", shape.lanes)
            .define("STATES", shape.states())
            .define("BATCH", shape.batch)
            .walk("kept", &shape.kept, shape.fit)
            .walk("reduced", &shape.reduced, shape.fit)
            .index("kept_count", shape.kept.len())
            .index("reduced_count", shape.reduced_count)
            .index("kept_is_inner", shape.kept_is_inner.into())
            .index("acrosses", shape.acrosses)
            .index("alongs", shape.alongs)
            .index("first_reach", shape.alongs.next_power_of_two() / 2)
            .index("splits", shape.splits)
            .index("rounds", shape.rounds())
            .divisor("groups", shape.groups())
            .divisor("inner_threads", if shape.kept_is_inner { shape.acrosses } else { shape.alongs })
            .resident_blocks(if shape.threads == 512 { 2 } else { 0 })
            .grid(shape.groups() * shape.splits, shape.threads)
    }
}
