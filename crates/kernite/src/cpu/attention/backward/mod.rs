//! The backward pass in tiles. Every sum has one task, which adds to it in a fixed order.
//!
//! By heads, a task has all that reads one head of keys, and makes each score once. By blocks there are many more
//! tasks, but those of the queries and those of the keys each make the scores for themselves.

mod task;

use std::marker::PhantomData;

use super::Engine;
use super::panel::SCORE_COST;
use super::run::Run;
use super::store::Store;
use super::tile::{HEIGHT, breadth};
use crate::cpu::blocks::{Cut, Part, Scratch, offsets, unravel};
use crate::cpu::cost::{self, Registers};
use crate::cpu::simd::Vector;
use crate::cpu::threads;
use crate::op::attention::{AttentionProblem, Bias};

const KEY_BLOCK: usize = 96;

/// A block of `q` and of the output's gradient. Both are held twice over, and all should stay in a core's own cache.
const QUERY_BYTES: usize = 96 << 10;

/// The keys of a task by blocks, which turns all the queries again.
const KEY_SLAB: usize = 3 * KEY_BLOCK;

/// The gradients that a task makes.
#[derive(Clone, Copy, Default)]
struct Wants {
    dq: bool,
    dk: bool,
    dv: bool,
    dbias: bool,
}

/// Tasks of one kind. Each has a part of the examples, the heads, the queries and the keys.
struct Stage {
    wants: Wants,
    cuts: [Cut; 4],
}

impl Stage {
    fn tasks(&self) -> usize {
        self.cuts.iter().map(|cut| cut.count()).product()
    }
}

pub(super) struct Backward<V> {
    store: Store,
    stages: Vec<Stage>,
    query_block: usize,
    key_block: usize,
    /// Of each query of a block, among the panels of scores.
    query_offsets: Vec<usize>,
    /// Of each key of a block: in a panel, among the sums of `dk`, and among those of `dv`.
    key_offsets: [Vec<usize>; 3],
    seconds: f64,
    scratch: Scratch,
    /// The fields of `task::Buffers`, in order.
    parts: [Part; 11],
    vector: PhantomData<V>,
}

fn parts(len: usize, size: usize) -> Cut {
    Cut { len, size: size.min(len) }
}

impl<V: Vector> Backward<V> {
    pub fn by_heads(problem: &AttentionProblem) -> Result<Self, String> {
        if problem.key_heads != problem.value_heads {
            return Err("needs as many heads of values as of keys".into());
        }
        let wants = Wants { dq: true, dk: true, dv: true, dbias: false };
        Ok(Self::new(problem, &[(wants, [1, problem.sharing(), usize::MAX, usize::MAX])]))
    }

    pub fn by_blocks(problem: &AttentionProblem) -> Self {
        let (none, is_joint) = (Wants::default(), problem.key_heads == problem.value_heads);
        let of_keys = |heads: usize| [1, problem.heads / heads, usize::MAX, KEY_SLAB];
        let stages = [
            (Wants { dq: true, ..none }, [1, 1, Self::query_block(problem), usize::MAX]),
            (Wants { dk: true, dv: is_joint, ..none }, of_keys(problem.key_heads)),
            (Wants { dv: true, ..none }, of_keys(problem.value_heads)),
        ];
        Self::new(problem, &stages[..if is_joint { 2 } else { 3 }])
    }

    fn query_block(problem: &AttentionProblem) -> usize {
        let most = (QUERY_BYTES / size_of::<V::Real>() / (problem.width + problem.value_width)).min(192);
        Cut::at_most(problem.queries.longest, most, breadth::<V>()).size
    }

    fn new(problem: &AttentionProblem, stages: &[(Wants, [usize; 4])]) -> Self {
        let (breadth, query_block, keys) = (breadth::<V>(), Self::query_block(problem), problem.keys.longest);
        let key_block = Cut::at_most(keys, KEY_BLOCK, HEIGHT).size;
        let dbias = problem.gradients.and_then(|gradients| gradients.dbias).map(|Bias { strides, .. }| {
            let sizes = [(strides.batch, 1), (strides.head, 1), (strides.row, query_block), (0, 0)];
            let sizes = sizes.map(|(stride, size)| if stride == 0 { usize::MAX } else { size });
            (Wants { dbias: true, ..Wants::default() }, sizes)
        });
        let lens = [problem.batch, problem.heads, problem.queries.longest, keys];
        let stage = |&(wants, sizes): &(Wants, [usize; 4])| Stage {
            wants,
            cuts: std::array::from_fn(|axis| parts(lens[axis], sizes[axis])),
        };
        let stages = Vec::from_iter(stages.iter().chain(&dbias).map(stage));

        let (mut scratch, padded) = (Scratch::default(), query_block.next_multiple_of(breadth));
        let store = Store::new::<V>(problem, key_block, lens[2] > query_block || problem.sharing() > 1, &mut scratch);
        let (width, value_width, pitches) = (problem.width, problem.value_width, store.pitches);
        let summed_keys = stages.iter().filter(|stage| stage.wants.dk).map(|stage| stage.cuts[3].size).max();

        let parts = [
            padded * width,
            padded * value_width,
            // The output passes through here.
            padded * width.max(value_width),
            padded,
            padded,
            query_block * pitches[0],
            query_block * pitches[1],
            padded * key_block,
            padded * key_block,
            summed_keys.unwrap_or(0) * (pitches[0] + pitches[1]),
            dbias.map_or(0, |_| (padded + 1) * keys),
        ]
        .map(|len| scratch.reserve(len * size_of::<V::Real>()));

        let cost = |stage: &Stage| {
            let Wants { dq, dk, dv, dbias } = stage.wants;
            let count = |products: [bool; 2]| products.into_iter().filter(|&is_made| is_made).count();
            let products = width * (1 + count([dq, dk])) + value_width * count([dv, dq || dk || dbias]);
            cost::elapsed(stage.tasks(), problem.scores() * (products + SCORE_COST) as f64 / V::LANES as f64)
        };
        let seconds = cost::seconds(Registers::of::<V>(), stages.iter().map(cost).sum());
        let query_offsets =
            (0..query_block).map(|query| query / breadth * breadth * key_block + query % breadth).collect();
        let key_offsets = [breadth, pitches[0], pitches[1]].map(|pitch| offsets([key_block], [pitch]));
        Self {
            store,
            stages,
            query_block,
            key_block,
            query_offsets,
            key_offsets,
            seconds,
            scratch,
            parts,
            vector: PhantomData,
        }
    }

    fn workers(&self) -> usize {
        cost::workers(self.stages.iter().map(Stage::tasks).sum())
    }
}

impl<V: Vector> Engine for Backward<V> {
    fn seconds(&self) -> f64 {
        self.seconds
    }

    fn workspace(&self) -> usize {
        self.workers().saturating_mul(self.scratch.bytes)
    }

    unsafe fn run(&self, run: Run<'_>) {
        for worker in 0..self.workers() {
            // SAFETY: no task has started.
            unsafe { self.store.clear(self.scratch.of(worker, run.workspace())) };
        }
        for stage @ Stage { wants, cuts } in &self.stages {
            threads::parallel_for(stage.tasks(), |task, worker| {
                let index = unravel(task, cuts.map(Cut::count));
                let ranges = std::array::from_fn(|axis| cuts[axis].get(index[axis]));
                // SAFETY: a stage's tasks divide the gradients that it wants, and each worker has its scratch.
                unsafe { self.task(&run, *wants, ranges, self.scratch.of(worker, run.workspace())) };
            });
        }
    }
}
