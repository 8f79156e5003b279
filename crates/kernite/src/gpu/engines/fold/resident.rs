//! A fold in one launch, which keeps what it gathers on the chip until it applies: see `sm80/resident_fold.h`.

use super::{Fold, ROUND_SECONDS, Shape, Steps};
use crate::DType;
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::engines::copying::zeros;
use crate::gpu::engines::walk::Fit;
use crate::gpu::engines::{Context, require};
use crate::gpu::launch::Together;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::map;

/// One block fills a unit, so each of its threads can have 128 registers.
const THREADS: usize = 512;
/// Alone, and where an epilogue's inputs take registers too.
const LOADS_IN_FLIGHT: [usize; 2] = [8, 6];
/// The most states in a group, and the bytes of each.
const MOST_STATES: usize = 128;
const STATE_BYTES: usize = 12;
/// Of a unit's shared memory, what is left to its first cache, where loads land.
const LANDING_BYTES: usize = 33 << 10;
/// The share of the L2 cache that still holds what was gathered when it is applied.
const CACHED_SHARE: f64 = 0.35;
/// Memory idles for so long while a block combines its states, and while a team does.
const EXCHANGE_SECONDS: [f64; 2] = [1.5e-6, 4e-6];
/// A run of memory whose neighbours are left for later costs as much as this many more bytes.
const RUN_BYTES: f64 = 20.0;

/// How the blocks divide the kept points, and what a thread holds.
struct Teams {
    shape: Shape,
    teams: usize,
    kept_items: usize,
    seconds: f64,
}

/// Of shared memory, for the states of a block's warps and their totals.
fn meeting_bytes(shape: &Shape) -> usize {
    (shape.threads / 32 + 1) * shape.acrosses * shape.states() * STATE_BYTES
}

impl Fold {
    /// The kernel must loop with `EACH_GROUP`, and use `KEEP` and `LOAD_AGAIN` on the tensors that it gathers.
    pub fn resident(&self, context: Context<'_>) -> Result<Recipe, String> {
        let (device, dtype) = (context.device, self.streamed[0].1.dtype());
        require!(device.level >= Level::Sm80, "needs sm_80");
        require!(self.gathered > 0 && dtype != DType::F64, "needs statistics to gather in f32");
        let shape = self.shape(context, Fit::Tight, false);
        let (threads, batch) = (THREADS, LOADS_IN_FLIGHT[usize::from(!self.inputs.is_empty())] / self.gathered);
        let (states, blocks) = (shape.states(), device.units);
        let widths = (0..6).map(|power| 1 << power).filter(|&acrosses| match shape.kept_is_inner {
            true => acrosses * states <= MOST_STATES && acrosses < 2 * shape.kept.len(),
            false => acrosses == 1,
        });
        let all = widths.flat_map(|acrosses| {
            let shape = Shape { threads, batch, acrosses, alongs: threads / acrosses, ..shape.clone() };
            (1..=blocks.min(shape.groups())).map(move |teams| self.in_teams(shape.clone(), teams, device))
        });
        let Teams { shape, teams, kept_items, seconds } =
            all.min_by(|a, b| a.seconds.total_cmp(&b.seconds)).ok_or("has nothing to fold")?;

        let (mut recipe, is_split) = (Recipe::default(), shape.splits > 1);
        let mail_words = usize::from(is_split) * teams * shape.acrosses * states * (shape.splits + 1) * STATE_BYTES / 2;
        // In whole vectors, so that one kernel clears it.
        let mail_words = mail_words.next_multiple_of(4);
        let mail = recipe.workspace(4 * mail_words.max(1));
        if is_split {
            let zeroing = zeros(DType::I32, mail_words, Context { aligned: true, ..context })?;
            recipe.append(zeroing, &[Binding::plain(map::slot::OUT, mail)]);
        }
        let launch = self
            .step(&shape, Steps { gathers: true, finishes: true, applies: true })
            .header(include_str!("../../kernels/sm80/resident_fold.h"))
            .index("across_bits", shape.acrosses.ilog2() as usize)
            .define("PARTS_IN_LANE", blocks.div_ceil(32))
            .define("GATHERED", self.gathered)
            .output("mail", DType::I32, mail)
            .divisor("teams", teams)
            .index("kept_items", kept_items)
            .dynamic_shared(kept_items * self.item_bytes(&shape) + meeting_bytes(&shape))
            .resident_blocks(1)
            .when(is_split, |launch| launch.together(Together::Grid))
            .grid(teams * shape.splits, threads);
        recipe.run.push(launch, seconds);
        Ok(recipe)
    }

    /// What a block gathers with one vector for each thread.
    fn item_bytes(&self, shape: &Shape) -> usize {
        self.gathered * shape.threads * shape.lanes * self.streamed[0].1.dtype().size()
    }

    fn in_teams(&self, shape: Shape, teams: usize, device: &Capabilities) -> Teams {
        let splits = (device.units / teams).min(shape.reduced_count.div_ceil(shape.alongs));
        let shape = Shape { splits, ..shape };
        let (items, item_bytes) = (shape.reduced_count.div_ceil(splits * shape.alongs), self.item_bytes(&shape));
        let kept_items = items.min(device.shared.saturating_sub(LANDING_BYTES + meeting_bytes(&shape)) / item_bytes);

        let (waves, blocks) = (shape.groups().div_ceil(teams), teams * splits);
        let cached_items = CACHED_SHARE * device.l2_bytes as f64 / (blocks * item_bytes) as f64;
        let spare_items = cached_items - (items - kept_items) as f64;
        let exchanging = EXCHANGE_SECONDS[usize::from(splits > 1)];
        let moves = self.applied as f64 + self.gathered as f64 * (-spare_items).max(0.0) / items as f64;
        let run = teams * shape.acrosses * item_bytes / (self.gathered * shape.threads);
        let scattered = if shape.kept_is_inner && waves > 1 { RUN_BYTES / run as f64 } else { 0.0 };
        let narrow = if shape.kept_is_inner && shape.groups() > 1 {
            (128.0 * teams as f64 / run as f64).max(1.0).powf(0.3)
        } else {
            1.0
        };
        let moving = Fit::Tight.seconds(device, (moves * self.bytes() as f64 * (1.0 + scattered) * narrow) as usize);
        let waits = (2 * waves * shape.rounds()) as f64 * ROUND_SECONDS;
        let seconds = moving.max(waits) + 0.1 * moving.min(waits) + waves as f64 * exchanging;
        Teams { shape, teams, kept_items, seconds }
    }
}
