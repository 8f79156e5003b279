//! Group norm in one launch, whose blocks hold their elements while they agree on the sums: see `sm80/norm_held.cu`.

use super::launches::{GRADIENT_SUMS, MOMENTS, inputs, kernel, streamed, sum_partials, traffic};
use crate::DType;
use crate::gpu::capabilities::{Capabilities, Level};
use crate::gpu::engines::copying::zeros;
use crate::gpu::engines::walk::{Fit, Walk, dividing, positions};
use crate::gpu::engines::{Context, require};
use crate::gpu::launch::Together;
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::map;
use crate::op::nest::Axes;
use crate::op::norm::NormProblem;

const THREADS: usize = 256;
const BLOCKS_PER_UNIT: usize = 2;
/// The most channels in a row.
const MOST_WIDTH: usize = 256;
const PAIR_BYTES: usize = 8;
/// The shared memory that the driver keeps for each block.
const RESERVED_BYTES: usize = 1024;

/// A block's wait in each row, alone and in a team, and for each item and each pair that a thread goes through.
const ROW_SECONDS: [f64; 2] = [2e-6, 4e-6];
const ITEM_SECONDS: f64 = 0.1e-6;
const PAIR_SECONDS: f64 = 0.15e-6;
/// A run of memory whose neighbours belong to other blocks costs as much as this many more bytes.
const RUN_BYTES: f64 = 12.0;
/// What the mail that a block reads costs, beside as many bytes of its elements.
const MAIL_SHARE: f64 = 0.4;

/// What any division of a problem starts from.
struct Layer<'a> {
    problem: &'a NormProblem,
    /// The channels in a vector: all its lanes, or 1.
    states: usize,
    /// Of one channel in one example, or of a vector of channels.
    points: usize,
}

/// How blocks and threads share the work, as the kernel names it.
struct Division {
    width: usize,
    alongs: usize,
    items: usize,
    members: usize,
    rows: usize,
    teams: usize,
    seconds: f64,
}

impl Layer<'_> {
    fn parts_in_thread(&self) -> usize {
        self.states.max(2)
    }

    /// What a block holds for one item of each thread.
    fn item_bytes(&self) -> usize {
        16 * THREADS * (1 + usize::from(self.problem.residual.or(self.problem.dy).is_some()))
    }

    fn divided(&self, width: usize, device: &Capabilities) -> Option<Division> {
        let (sizes, is_channels_last) = (self.problem.x.sizes(), self.states > 1);
        let alongs = THREADS * self.states / width;
        // Runs along a plane keep to whole lines of 64 bytes.
        let alongs = Some(if is_channels_last { alongs } else { alongs / 4 * 4 }).filter(|&alongs| alongs > 0)?;
        let parts = THREADS * self.parts_in_thread();
        let room = ((device.shared + RESERVED_BYTES) / BLOCKS_PER_UNIT)
            .checked_sub(RESERVED_BYTES + PAIR_BYTES * (parts + 2 * MOST_WIDTH))?;
        let most_items = Some(room / self.item_bytes()).filter(|&items| items > 0)?;
        let (rows, blocks) = (sizes[..3].iter().product::<usize>() / width, device.units * BLOCKS_PER_UNIT);
        let (all_items, most_members) =
            (self.points.div_ceil(alongs), if width / sizes[2] <= THREADS { blocks } else { 1 });
        let least_members = all_items.div_ceil(most_items);
        let with = |members: usize| {
            let items = all_items.div_ceil(members);
            let members = all_items.div_ceil(items);
            let teams = (blocks / members).min(rows);
            let run = 16 * if is_channels_last { width / self.states } else { alongs };
            let is_scattered = is_channels_last && width < sizes[1] * sizes[2];
            let waste = if is_scattered { RUN_BYTES + dividing(64, [run]).abs_diff(64) as f64 } else { 0.0 };
            let mail = (members * width / sizes[2] * PAIR_BYTES) as f64 / (items * self.item_bytes()) as f64;
            let moving =
                Fit::Tight.seconds(device, traffic(self.problem)) * (1.0 + waste / run as f64 + MAIL_SHARE * mail);
            let pairs = (members * width / sizes[2]).div_ceil(THREADS) + self.states;
            let each =
                ROW_SECONDS[usize::from(members > 1)] + items as f64 * ITEM_SECONDS + pairs as f64 * PAIR_SECONDS;
            let seconds = moving.hypot(0.5 * rows.div_ceil(teams) as f64 * each) + each;
            Division { width, alongs, items, members, rows, teams, seconds }
        };
        // More blocks than a row needs, where they would otherwise have nothing to do.
        let filling = |teams: usize| (blocks / teams).min(most_members).min(all_items).max(least_members);
        let most_teams = (least_members <= most_members).then(|| (blocks / least_members).min(rows))?;
        [least_members, filling(most_teams)].map(with).into_iter().min_by(|a, b| a.seconds.total_cmp(&b.seconds))
    }
}

pub(super) fn recipe(problem: &NormProblem, context: Context<'_>) -> Result<Recipe, String> {
    let (dtype, device, sizes) = (problem.x.dtype(), context.device, problem.x.sizes());
    require!(problem.is_grouped(), "is for group and instance norms");
    require!(device.level >= Level::Sm80 && dtype != DType::F64, "needs sm_80, and sums in f32");
    let (streamed, inputs, channel_axes) = (streamed(problem), inputs(problem), Axes::of(0..3));
    let tensors = [&streamed[..], &inputs, &[("cells", positions(&problem.x, channel_axes))]].concat();
    let (kept, reduced) = (Walk::new(&tensors, channel_axes), Walk::new(&tensors, channel_axes.others()));
    require!(kept.strides(tensors.len() - 1).is_sorted_by(|a, b| a > b), "needs each example's channels together");

    let (lanes, is_channels_last) = (16 / dtype.size(), kept.steps()[0] == 1);
    let (inner, outer) = if is_channels_last { (&kept, &reduced) } else { (&reduced, &kept) };
    let steps = inner.steps();
    let moves = |&tensor: &usize| tensor < streamed.len() || steps[tensor] != 0;
    let is_whole = |tensor| dividing(inner.lanes(tensor, lanes), outer.strides(tensor)) == lanes;
    require!(context.aligned && (0..tensors.len() - 1).filter(moves).all(is_whole), "needs vectors of 16 bytes");
    let (states, reduced) = if is_channels_last { (lanes, reduced) } else { (1, reduced.in_vectors(lanes)) };

    let (layer, sharers, channels) = (Layer { problem, states, points: reduced.len() }, sizes[2], sizes[1] * sizes[2]);
    let widths = (sharers..=MOST_WIDTH).step_by(sharers).filter(|it| channels % it == 0 && it % states == 0);
    let divisions = widths.filter_map(|width| layer.divided(width, device));
    let Division { width, alongs, items, members, rows, teams, seconds } =
        divisions.min_by(|a, b| a.seconds.total_cmp(&b.seconds)).ok_or("needs groups that fit on the chip")?;

    let mut recipe = Recipe::default();
    let mail_bytes = usize::from(members > 1) * rows * members * width / sharers * PAIR_BYTES;
    let mail = recipe.workspace(mail_bytes);
    if members > 1 {
        let zeroing = zeros(DType::I32, mail_bytes / 4, Context { aligned: true, ..context })?;
        recipe.append(zeroing, &[Binding::plain(map::slot::OUT, mail)]);
    }
    let mut launch = kernel("norm_held", include_str!("../../kernels/sm80/norm_held.cu"), problem);
    for ((name, _), &step) in inputs.iter().zip(&steps[streamed.len()..]) {
        launch = launch.reads(name, lanes, step, &[]);
    }
    let slabs = sizes[0] * members;
    let partials = problem.learns().then(|| recipe.workspace(slabs * channels * PAIR_BYTES));
    let launch = partials
        .into_iter()
        .fold(launch, |launch, partials| launch.output("partials", DType::F32, partials))
        .header(if problem.dy.is_some() { GRADIENT_SUMS } else { MOMENTS })
        .header(include_str!("../../kernels/sm80/warp.h"))
        .flag("LEARNS", problem.learns())
        .define("LANES", lanes)
        .define("STATES", states)
        .define("PARTS_IN_THREAD", layer.parts_in_thread())
        .define("MOST_WIDTH", MOST_WIDTH)
        .output("mail", DType::I32, mail)
        .walk("kept", &kept, Fit::Tight)
        .walk("reduced", &reduced, Fit::Tight)
        .divisor("members", members)
        .divisor("sharers", sharers)
        .divisor("alongs", alongs)
        .divisor("inner_threads", if is_channels_last { width / states } else { alongs })
        .divisor("parameter_count", channels)
        .index("width", width)
        .divisor("row_groups", width / sharers)
        .index("row_count", rows)
        .index("teams", teams)
        .index("lateness", if rows > teams { (0.5e9 * seconds / rows.div_ceil(teams) as f64) as usize } else { 0 })
        .index("slabs", slabs)
        .index("point_count", layer.points)
        .index("block_points", items * alongs)
        .dynamic_shared(items * layer.item_bytes())
        .resident_blocks(BLOCKS_PER_UNIT)
        .when(members > 1, |launch| launch.together(Together::Grid))
        .grid(teams * members, THREADS);
    recipe.run.push(launch.rarely_blends("out"), seconds);
    partials.inspect(|&partials| sum_partials(&mut recipe, problem, partials, slabs, context));
    Ok(recipe)
}
