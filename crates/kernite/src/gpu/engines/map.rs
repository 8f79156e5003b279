//! Element-wise operations, and copies between layouts.

use super::walk::{Fit, THREADS, Walk, dividing};
use super::{Bid, Context, expression, require};
use crate::gpu::launch::{Factor, KernelLaunch};
use crate::gpu::recipe::Recipe;
use crate::op::map::{MapProblem, slot};
use crate::op::nest::{Axes, Axis};
use crate::op::pointwise::Input;
use crate::{DType, TensorDesc};

const MAP: &str = include_str!("../kernels/portable/map.cl");
const TRANSPOSE: &str = include_str!("../kernels/portable/transpose.cl");

/// The tiles of a transpose, as elements along the input's and the output's contiguous axes.
const TILES: [(usize, usize); 5] = [(64, 64), (32, 128), (128, 32), (16, 128), (128, 16)];

pub(super) fn bids(problem: &MapProblem, context: Context<'_>) -> Vec<Bid> {
    vec![
        Bid::new("map", Ok(direct(problem, context, Fit::Loose))),
        Bid::new("map-vector", Ok(direct(problem, context, Fit::Tight))),
        Bid::new("transpose", transpose(problem, context)),
    ]
}

/// The output, and then the inputs.
fn tensors(problem: &MapProblem) -> Vec<(&'static str, TensorDesc)> {
    let inputs = expression::inputs(Some(&problem.program)).map(|(name, input)| (name, input.layout));
    [("out", problem.out)].into_iter().chain(inputs).collect()
}

fn bytes(desc: &TensorDesc) -> usize {
    desc.len().min(desc.span()) * desc.dtype().size()
}

fn direct(problem: &MapProblem, context: Context<'_>, fit: Fit) -> Recipe {
    let tensors = tensors(problem);
    let walk = Walk::new(&tensors, Axes::ALL);
    let steps = walk.steps();
    let moves = |&index: &usize| index == 0 || steps[index] != 0;
    let widths =
        (0..tensors.len()).filter(moves).map(|index| walk.lanes(index, fit.lanes(context, tensors[index].1.dtype())));
    let lanes = widths.min().unwrap_or(1);
    let walk = walk.in_vectors(lanes);
    let batch = match fit {
        Fit::Loose => 2,
        Fit::Tight if lanes * problem.out.dtype().size() < 8 => 8,
        Fit::Tight => 4 / tensors.len().saturating_sub(1).clamp(1, 4),
    };

    let (program, dtype) = (&problem.program, problem.out.dtype());
    let mut launch =
        KernelLaunch::new("map", MAP, program.real).blended("out", dtype, slot::OUT).expression(Some(program), dtype);
    for (&(name, _), &step) in tensors.iter().zip(&steps).skip(1) {
        launch = launch.reads(name, lanes, step, &[]);
    }
    if program.steps().last().is_some_and(|step| step.is_integer()) {
        let (least, most) = match dtype {
            DType::U8 => (0, u8::MAX.into()),
            DType::I32 => (i32::MIN.into(), i32::MAX.into()),
            DType::I64 => (i64::MIN, i64::MAX),
            DType::F16 | DType::BF16 | DType::F32 | DType::F64 => unreachable!("a program gives {dtype} a real"),
        };
        launch = launch.define("OUT_LEAST", expression::integer(least)).define("OUT_MOST", expression::integer(most));
    }
    let launch = launch
        .define("LANES", lanes)
        .define("BATCH", batch)
        .index("count", walk.len())
        .walk("at", &walk, fit)
        .cover(walk.len().div_ceil(batch), THREADS);
    // A strided read fetches more than it uses, unless the loop is so short that its neighbours use the rest.
    let waste = |step: usize| step.min(walk.nest.innermost().size.div_ceil(6)).clamp(1, 4);
    let moved = tensors.iter().zip(&steps).map(|((_, desc), &step)| bytes(desc) * waste(step));
    Recipe::single(launch, fit.seconds(context.device, moved.sum()))
}

fn transpose(problem: &MapProblem, context: Context<'_>) -> Result<Recipe, String> {
    let Input { slot: source, layout: a, .. } = *problem.program.copied().ok_or("only copies")?;
    let mut outer = Walk::new(&[("out", problem.out), ("a", a)], Axes::ALL);
    let (along_o, axes) = (outer.nest.innermost(), &outer.nest.axes);
    let i = axes[..axes.len() - 1].iter().position(|axis| axis.strides[1] == 1).filter(|_| along_o.strides[0] == 1);
    let i = i.ok_or("needs the input and the output contiguous along different axes")?;
    let along_i = outer.nest.axes.remove(i);
    outer.nest.axes.pop();
    if outer.nest.axes.is_empty() {
        outer.nest.axes.push(Axis { size: 1, strides: Default::default() });
    }
    require!(along_i.size.min(along_o.size) > 4, "needs more than 4 elements along both contiguous axes");

    let real = problem.program.real;
    let padded = |&(i, o): &(usize, usize)| along_i.size.next_multiple_of(i) * along_o.size.next_multiple_of(o);
    let fitting = TILES.into_iter().filter(|&(i, o)| (i + 1) * o * real.size() <= context.device.static_shared);
    // Short runs cost sectors, so a narrow tile must save a good deal.
    let tile =
        fitting.min_by_key(|tile| padded(tile) * (8 + 64 / tile.0.min(tile.1))).ok_or("needs more shared memory")?;
    let lanes = |tensor: usize, desc: &TensorDesc, size: usize, step: usize| {
        dividing(Fit::Tight.lanes(context, desc.dtype()).min(8), outer.strides(tensor).chain([size, step]))
    };
    let (tiles_i, tiles_o) = (along_i.size.div_ceil(tile.0), along_o.size.div_ceil(tile.1));
    let launch = KernelLaunch::new("transpose", TRANSPOSE, real)
        .input("a", a.dtype(), source)
        .scalar("a_alpha", Factor::Alpha(source))
        .blended("out", problem.out.dtype(), slot::OUT)
        .define("TILE_I", tile.0)
        .define("TILE_O", tile.1)
        .define("IN_LANES", lanes(1, &a, along_i.size, along_o.strides[1]))
        .define("OUT_LANES", lanes(0, &problem.out, along_o.size, along_i.strides[0]))
        .index("size_i", along_i.size)
        .index("size_o", along_o.size)
        .index("a_step", along_o.strides[1])
        .index("out_step", along_i.strides[0])
        .divisor("tiles_i", tiles_i)
        .divisor("tiles_o", tiles_o)
        .walk("outer", &outer, Fit::Tight)
        .grid(outer.len() * tiles_i * tiles_o, context.device.threads(THREADS).max(64));
    let moved = (bytes(&a) + bytes(&problem.out)).max(outer.len() * padded(&tile) * 2);
    Ok(Recipe::single(launch, Fit::Tight.seconds(context.device, moved + (1 << 16))))
}
