//! Group norm channel by channel: sums for each, a small launch that joins a group's, and a pass for the results.
//!
//! Vectors may then lie across groups, as channels-last needs, and the gradients of the parameters take no pass.

use super::launches::{TEAM, kernel, step, sum_partials, with_statistics};
use crate::gpu::engines::fold::Fold;
use crate::gpu::engines::walk::{THREADS, positions};
use crate::gpu::engines::{Bid, Context, best_of};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::nest::Axes;
use crate::op::norm::{NormProblem, slot};

const GROUPS: &str = include_str!("../../kernels/portable/norm_groups.cl");

/// The slots that stand for scratch memory in the folds.
const CELLS: usize = slot::SUM + 1;
const GROUP_SUMS: usize = slot::SUM + 2;

pub(super) fn bids(problem: &NormProblem, context: Context<'_>) -> Vec<Bid> {
    if !problem.is_grouped() {
        return vec![Bid::new("norm-channels", Err("is for group and instance norms".into()))];
    }
    let (real, sizes, is_backward) = (problem.statistics.dtype(), problem.x.sizes(), problem.dy.is_some());
    let (groups, sharers, cell_count) = (sizes[0] * sizes[1], sizes[2], sizes[..3].iter().product::<usize>());
    let statistics = positions(&problem.x, Axes::of(0..3));
    let by_channel =
        NormProblem { reduced: Axes::of(0..3).others(), statistics: statistics.with_dtype(real), ..*problem };

    let bare =
        NormProblem { scale: None, bias: None, dscale: None, dbias: None, sum: None, epilogue: None, ..by_channel };
    let gather = step(&NormProblem { out: problem.x, saves: false, ..bare }, sharers, true);
    let gather = Fold { launch: gather.launch.output("cells", real, CELLS).index("cell_count", cell_count), ..gather };
    let apply = step(&NormProblem { saves: false, ..by_channel }, sharers, false);
    let launch = match is_backward {
        true => apply.launch.input("group_sums", real, GROUP_SUMS),
        false => with_statistics(apply.launch),
    };
    let apply = best_of(Fold { launch, gathered: 0, ..apply }.bids("", context), context);

    let team = context.device.threads(sharers.next_power_of_two().min(THREADS));
    let threads = context.device.threads(team.max(THREADS / 4));
    let joining = NormProblem { residual: None, sum: None, epilogue: None, bias: None, saves: true, ..*problem };
    let joining =
        kernel("norm_groups", GROUPS, &NormProblem { scale: problem.scale.filter(|_| is_backward), ..joining })
            .header(TEAM)
            .flag("IS_SIDE_BY_SIDE", false)
            .input("cells", real, CELLS)
            .when(is_backward, |launch| launch.output("group_sums", real, GROUP_SUMS))
            .flag("IS_BACKWARD", is_backward)
            .define("TEAM", team)
            .index("cell_count", cell_count)
            .index("groups", sizes[1])
            .index("sharers", sharers)
            .scalar("points", (problem.x.len() / cell_count) as f64)
            .grid(groups.div_ceil(threads / team), threads);

    let whole = |gather: Recipe| {
        let mut recipe = Recipe::default();
        let cells = recipe.workspace(3 * cell_count * real.size());
        let mut bindings = vec![Binding::plain(CELLS, cells)];
        if is_backward {
            bindings.push(Binding::plain(GROUP_SUMS, recipe.workspace(2 * groups * real.size())));
        } else if !problem.saves {
            let statistics = [slot::MEAN, slot::INVERSE];
            bindings.extend(statistics.map(|slot| Binding::plain(slot, recipe.workspace(groups * real.size()))));
        }
        for part in [gather, Recipe::single(joining.clone(), 0.0), apply.clone()?] {
            recipe.append(part, &bindings);
        }
        if problem.learns() {
            sum_partials(&mut recipe, problem, cells, sizes[0], context);
        }
        Ok(recipe)
    };
    // A problem so small that it wants a loose fit is better off with one launch.
    let gathers = gather.bids("norm-channels", context).into_iter().skip(1);
    gathers.map(|bid| Bid { outcome: bid.outcome.and_then(whole), ..bid }).collect()
}
