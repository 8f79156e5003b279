//! What attention's engines share: the arguments that `attention.h` names, and the backward pass's first step.

use super::super::Context;
use crate::DType;
use crate::gpu::launch::{Factor, KernelLaunch, Place};
use crate::gpu::recipe::Recipe;
use crate::op::attention::{AttentionProblem, Diagonal, Mask, Pages, Sequence, Strides, Table, slot};

/// A kernel after `attention.h`, with the problem's sizes, tables, mask, bias, dropout and scale.
///
/// It adds `q`, `k` and the other tensors of rows with [`KernelLaunch::rows`]. No length or head count is compiled in.
pub(super) fn kernel(name: &'static str, text: &'static str, problem: &AttentionProblem) -> KernelLaunch {
    let AttentionProblem { heads, mask, bias, dropout, .. } = *problem;
    let has_window = matches!(mask, Mask::Window(_));
    let is_bottom_right = matches!(mask, Mask::Causal(Diagonal::BottomRight) | Mask::Window(Diagonal::BottomRight));
    let mut launch = KernelLaunch::new(name, text, problem.dtype.accumulator())
        .header(include_str!("../../kernels/draws.h"))
        .header(include_str!("../../kernels/attention.h"))
        .define("WIDTH", problem.width)
        .define("VALUE_WIDTH", problem.value_width)
        .flag("CAUSAL", matches!(mask, Mask::Causal(_)))
        .flag("WINDOW", has_window)
        .flag("BOTTOM_RIGHT", is_bottom_right)
        .flag("HAS_BIAS", bias.is_some())
        .flag("DROPOUT", dropout.is_some())
        .divisor("heads", heads)
        .divisor("key_sharing", heads / problem.key_heads)
        .divisor("value_sharing", heads / problem.value_heads)
        .scalar("scale", Factor::Alpha(slot::SCALE))
        .sequence("query", problem.queries, [slot::QUERY_LENGTHS, slot::QUERY_OFFSETS])
        .sequence("key", problem.keys, [slot::KEY_LENGTHS, slot::KEY_OFFSETS])
        .pages("k", problem.key_pages, slot::KEY_PAGES)
        .pages("v", problem.value_pages, slot::VALUE_PAGES);
    if has_window {
        launch = launch.scalar("before", Factor::Alpha(slot::BEFORE)).scalar("after", Factor::Alpha(slot::AFTER));
    }
    if let Some(bias) = bias {
        launch = launch.input("bias", bias.dtype, slot::BIAS).strides("bias", bias.strides);
    }
    if let Some([seed, offset]) = dropout {
        launch = launch.input("seed", seed, slot::SEED).input("offset", offset, slot::OFFSET);
        launch = launch.scalar("keep", Factor::Alpha(slot::KEEP));
    }
    launch
}

pub(super) fn name_of(slot: usize) -> &'static str {
    match slot {
        slot::Q => "q",
        slot::K => "k",
        slot::V => "v",
        slot::OUT => "out",
        slot::DOUT => "dout",
        slot::DQ => "dq",
        slot::DK => "dk",
        _ => "dv",
    }
}

/// The most neighbours, up to 16 bytes, in which the rows of all these tensors can be moved.
pub(super) fn lanes(problem: &AttentionProblem, slots: &[usize], context: Context<'_>) -> usize {
    let most = if context.aligned { 16 / problem.dtype.size() } else { 1 };
    let bits = slots.iter().fold(most, |bits, &slot| {
        let Strides { batch, head, row, column } = problem.strides(slot);
        bits | batch | head | row | usize::from(column != 1) | problem.width_of(slot)
    });
    1 << bits.trailing_zeros()
}

impl KernelLaunch {
    /// Adds `q`, `k`, `v`, `out` or their gradients by those names, each with its [strides](Self::strides).
    pub(super) fn rows(self, problem: &AttentionProblem, slots: &[usize]) -> Self {
        slots.iter().fold(self, |launch, &slot| {
            let (name, strides) = (name_of(slot), problem.strides(slot));
            let is_output = slot > slot::DOUT || slot == slot::OUT && problem.gradients.is_none();
            let add = if is_output { Self::output } else { Self::input };
            add(launch, name, problem.dtype, slot).strides(name, strides)
        })
    }

    /// Adds `statistics` if there are any, for `STATISTIC_AT`, and says so in `HAS_STATISTICS`.
    pub(super) fn statistics(self, problem: &AttentionProblem) -> Self {
        let launch = self.flag("HAS_STATISTICS", problem.statistics.is_some());
        let Some(statistics) = problem.statistics else { return launch };
        let add = if problem.gradients.is_none() { Self::output } else { Self::input };
        add(launch, "statistics", problem.dtype.accumulator(), slot::STATISTICS)
            .strides("statistics", statistics.strides)
            .flag("RAGGED_STATISTICS", statistics.is_ragged)
    }

    /// `name_batch`, `name_head`, `name_row` and `name_column`. The last is compiled in if it is 1.
    pub(super) fn strides(self, name: &str, Strides { batch, head, row, column }: Strides) -> Self {
        self.index(format!("{name}_batch"), batch)
            .index(format!("{name}_head"), head)
            .index(format!("{name}_row"), row)
            .index_or_one(format!("{name}_column"), column)
    }

    /// Adds `deltas`, `shifts` and their pitch, for `SUMMARY_AT`.
    pub(super) fn summary(self, Summary { deltas, shifts, pitch, real, .. }: Summary) -> Self {
        self.input("deltas", real, deltas).input("shifts", real, shifts).index("summary_pitch", pitch)
    }

    fn table(self, name: String, Table { dtype, stride }: Table, slot: usize) -> Self {
        self.index(format!("{name}_step"), stride).input(name, dtype, slot)
    }

    fn sequence(self, side: &str, Sequence { longest, lengths, ragged }: Sequence, slots: [usize; 2]) -> Self {
        let length = lengths.map_or("FULL", |lengths| if lengths.is_cumulative { "CUMULATIVE" } else { "LISTED" });
        let mut launch = self
            .index(format!("{side}_longest"), longest)
            .define(format!("{side}_LENGTH"), format!("{length}_LENGTH"))
            .define(format!("{side}_SPAN"), if ragged.is_some() { "RAGGED_SPAN" } else { "DENSE_SPAN" })
            .flag(format!("{side}_RAGGED"), ragged.is_some());
        if let Some(lengths) = lengths {
            launch = launch.table(format!("{side}_lengths"), lengths.table, slots[0]);
        }
        let Some(ragged) = ragged else { return launch };
        launch
            .table(format!("{side}_offsets"), ragged.table, slots[1])
            .index_or_one(format!("{side}_per_row"), ragged.per_row)
            .index(format!("{side}_rows"), ragged.rows)
    }

    fn pages(self, name: &str, pages: Option<Pages>, slot: usize) -> Self {
        let launch = self.define(format!("{name}_ADDRESS"), if pages.is_some() { "PAGED_AT" } else { "KEY_AT" });
        let Some(Pages { table, batch_stride, rows, count }) = pages else { return launch };
        launch
            .table(format!("{name}_pages"), table, slot)
            .index(format!("{name}_pages_batch"), batch_stride)
            .divisor(format!("{name}_page_rows"), rows)
            .index(format!("{name}_pool"), count)
    }
}

/// Two numbers for each query, in workspace of `[batch, heads, pitch]`: see `attention_summary.cl`.
#[derive(Clone, Copy)]
pub(super) struct Summary {
    pub deltas: Place,
    pub shifts: Place,
    pub pitch: usize,
    /// Words that start as 0: one, and one more for every [`Summary::ROWS_PER_MARK`] rows.
    pub marks: Place,
    real: DType,
}

impl Summary {
    pub const ROWS_PER_MARK: usize = 32;

    /// Has `recipe` make them next, in rows that are padded to a multiple of `tile`.
    pub fn add(recipe: &mut Recipe, problem: &AttentionProblem, tile: usize, context: Context<'_>) -> Self {
        let (real, pitch) = (problem.dtype.accumulator(), problem.queries.longest.next_multiple_of(tile));
        let (items, slots) = (problem.batch * problem.heads * pitch, [slot::OUT, slot::DOUT]);
        let [deltas, shifts] = [(); 2].map(|()| recipe.workspace(items * real.size()));
        let mark_count = 1 + items / Self::ROWS_PER_MARK;
        let marks = recipe.workspace(mark_count * DType::I32.size());
        let (lanes, threads) = (lanes(problem, &slots, context), context.device.threads(256));
        let team = (problem.value_width / lanes).next_power_of_two().min(threads).min(8);
        let launch = kernel("attention_summary", include_str!("../../kernels/portable/attention_summary.cl"), problem)
            .rows(problem, &slots)
            .statistics(problem)
            .output("deltas", real, deltas)
            .output("shifts", real, shifts)
            .output("marks", DType::I32, marks)
            .index("mark_count", mark_count)
            .define("LANES", lanes)
            .define("TEAM", team)
            .index("items", items)
            .divisor("pitch", pitch)
            .grid(items.div_ceil(threads / team), threads);
        let bytes = items as f64 * (2 * problem.value_width * problem.dtype.size()) as f64;
        recipe.run.push(launch, context.device.memory_seconds(bytes));
        Self { deltas, shifts, pitch, marks, real }
    }
}
