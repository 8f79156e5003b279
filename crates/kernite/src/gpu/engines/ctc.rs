//! The CTC loss and its gradient.

use std::f64::consts::{LN_2, LOG2_E};

use super::{Bid, Context};
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::ctc::{CtcProblem, NEVER, slot};
use crate::{DType, TensorDesc};

/// A unit's cycles for a step of the paths, if the one before it comes through the cache, or through shared memory.
const STEP_CYCLES: [f64; 2] = [1700.0, 300.0];

pub(super) fn bids(problem: &CtcProblem, context: Context<'_>) -> Vec<Bid> {
    let CtcProblem { blank, longest, unspelled, logits, lengths, labels, label_lengths, loss, gradient } = *problem;
    let (device, real, [steps, batch, classes]) =
        (context.device, loss.dtype(), [0, 1, 2].map(|axis| logits.sizes()[axis]));
    let (states, [directions, kept]) = (2 * longest + 1, if gradient.is_some() { [2, steps] } else { [1, 2] });
    let mut recipe = Recipe::default();
    let [normalisers, paths, totals] = [2 * steps * batch, 2 * directions * batch * kept * states, 2 * batch]
        .map(|len| recipe.workspace(len * real.size()));
    let [sizes, firsts, links] =
        [2, classes, longest.max(1)].map(|len| recipe.workspace((directions - 1) * batch * len * size_of::<i32>()));

    let strides = |launch: KernelLaunch, name: &str, desc: &TensorDesc| {
        let each = ["time", "example", "class"].into_iter().zip(desc.strides());
        each.fold(launch, |launch, (axis, &stride)| launch.index(format!("{name}_{axis}"), stride))
    };
    let constant = |value: f64| format!("{value:e}{}", if real == DType::F64 { "" } else { "f" });
    let kernel = |name, text| {
        strides(KernelLaunch::new(name, text, real), "logits", &logits)
            .header(include_str!("../kernels/ctc.h"))
            .define("NEVER", format!("({})", constant(NEVER)))
            .define("LN_2", constant(LN_2))
            .define("LOG2_E", constant(LOG2_E))
            .input("logits", logits.dtype(), slot::LOGITS)
            .output("normalisers", real, normalisers)
            .index("steps", steps)
            .index("batch", batch)
            .index("classes", classes)
    };
    let on_paths = |name, text| {
        let launch = kernel(name, text).output("paths", real, paths).index("kept", kept).index("states", states);
        let launch = launch.flag("HAS_GRADIENT", gradient.is_some());
        launch.index("blank", blank).index("longest", longest).when(gradient.is_some(), |launch| {
            let launch = launch.output("totals", real, totals).output("sizes", DType::I32, sizes);
            launch.output("firsts", DType::I32, firsts).output("links", DType::I32, links)
        })
    };
    // Few sizes of team and of block, since each is compiled.
    let in_teams = |launch: KernelLaunch, items: usize| {
        let team = device.threads([8, 32].into_iter().find(|&team| items <= 8 * team).unwrap_or(256));
        let threads = device.threads(128).max(team);
        launch.define("TEAM", team).grid((steps * batch).div_ceil(threads / team), threads)
    };
    let threads = [32, 160].into_iter().find(|&threads| states <= threads).unwrap_or(544).min(device.max_threads);
    // PoCL crashes on that form of the kernel, which a processor has no use for.
    let has_thread_for_each_state = states <= threads && !device.is_processor();
    let reading = device.memory_seconds((logits.len() * logits.dtype().size()) as f64);

    let launch = kernel("ctc_normalisers", include_str!("../kernels/portable/ctc_normalisers.cl"));
    recipe.run.push(in_teams(launch, classes), reading);

    let launch = on_paths("ctc_paths", include_str!("../kernels/portable/ctc_paths.cl"))
        .input("lengths", lengths.dtype(), slot::LENGTHS)
        .input("labels", labels.dtype(), slot::LABELS)
        .input("label_lengths", label_lengths.dtype(), slot::LABEL_LENGTHS)
        .blended("loss", real, slot::LOSS)
        .flag("IS_CONCATENATED", labels.rank() == 1)
        .flag("HAS_THREAD_FOR_EACH_STATE", has_thread_for_each_state)
        .scalar("unspelled", unspelled)
        .index("all_labels", labels.len())
        .index("labels_example", labels.strides()[0])
        .index("labels_step", labels.strides()[labels.rank() - 1])
        .index("lengths_step", lengths.strides()[0])
        .index("label_lengths_step", label_lengths.strides()[0])
        .index("loss_step", loss.strides()[0])
        .grid(directions * batch, threads);
    let turns = steps as f64 * states.div_ceil(launch.threads) as f64 * launch.blocks.div_ceil(4 * device.units) as f64;
    recipe.run.push(launch, turns * STEP_CYCLES[usize::from(has_thread_for_each_state)] / device.clock);

    if let Some(gradient) = gradient {
        let launch = on_paths("ctc_gradient", include_str!("../kernels/portable/ctc_gradient.cl"));
        let launch = strides(launch.blended("gradient", gradient.dtype(), slot::GRADIENT), "gradient", &gradient);
        let seconds = 2.0 * reading + device.memory_seconds((4 * batch * steps * states * real.size()) as f64);
        recipe.run.push(in_teams(launch, classes.max(longest)), seconds);
    }
    vec![Bid::new("ctc", Ok(recipe))]
}
