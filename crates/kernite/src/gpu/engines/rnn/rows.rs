//! The matrices of a recurrent network, as its kernels and its products take them.

use crate::DType;
use crate::backend::OPERAND_ALIGNMENT;
use crate::gpu::engines::Context;
use crate::gpu::engines::product::{self, Product};
use crate::gpu::launch::{Base, Factor, KernelLaunch, Place};
use crate::gpu::recipe::{Binding, Recipe};
use crate::op::RnnParameter;
use crate::op::matmul::{self, MatMulProblem};
use crate::op::rnn::{Pass, RnnProblem, Rows, pitch, slot};

pub(super) const DRAWS: &str = include_str!("../../kernels/draws.h");

/// The features that a thread of a copy takes, where they lie in such vectors.
const LANES: usize = 4;

/// A matrix for each direction. Whatever a product reads has the problem's type, and the rest the accumulator's.
#[derive(Clone, Copy)]
pub(super) struct Matrix {
    pub place: Place,
    pub dtype: DType,
    pub pitch: usize,
    pub direction: usize,
}

impl Matrix {
    pub fn saved(rows: Rows, dtype: DType) -> Self {
        let place = Place::from(slot::RESERVE).plus(rows.start * dtype.accumulator().size());
        Self { place, dtype, pitch: rows.pitch, direction: rows.direction }
    }

    /// Sets aside `count` matrices in the workspace.
    pub fn new(recipe: &mut Recipe, dtype: DType, [count, rows, width]: [usize; 3]) -> Self {
        let (pitch, direction) = (pitch(width), rows * pitch(width));
        Self { place: recipe.workspace(count * direction * dtype.size()), dtype, pitch, direction }
    }

    /// The matrices from the one at `index` on.
    pub fn skip(self, index: usize) -> Self {
        Self { place: self.place.plus(index * self.direction * self.dtype.size()), ..self }
    }

    pub fn strides(self) -> [usize; 3] {
        [self.direction, self.pitch, 1]
    }

    /// Gives a kernel `name`, with its strides for `AT`.
    pub fn bind(self, launch: KernelLaunch, name: &'static str) -> KernelLaunch {
        let launch = launch.output(name, self.dtype, self.place).index(format!("{name}_pitch"), self.pitch);
        launch.index(format!("{name}_direction"), self.direction)
    }
}

/// Direction 0 of a parameter, or of its gradient.
pub(super) fn parameter(problem: &RnnProblem, layer: usize, parameter: RnnParameter) -> Matrix {
    let ([start, direction], [_, pitch]) =
        (problem.network.place(layer, parameter), problem.network.sizes(layer, parameter));
    Matrix {
        place: Place::from(slot::WEIGHTS).plus(start * problem.dtype.size()),
        dtype: problem.dtype,
        pitch,
        direction,
    }
}

/// The context of a step that works on `places`.
pub(super) fn context_at<'a>(context: Context<'a>, places: &[Place]) -> Context<'a> {
    let is_aligned = |place: &Place| {
        place.bytes.is_multiple_of(OPERAND_ALIGNMENT) && (context.aligned || !matches!(place.base, Base::Operand(_)))
    };
    Context { aligned: places.iter().all(is_aligned), ..context }
}

/// The quickest recipe for a product whose result has `dtype`.
pub(super) fn multiplying(problem: &MatMulProblem, dtype: DType, context: Context<'_>) -> Result<Recipe, String> {
    let mut product = Product::of(problem, context.aligned);
    product.output.dtype = dtype;
    product::best(&product, context)
}

/// The operands of `c = alpha a b + beta c`.
pub(super) fn operands([a, b, c]: [Place; 3], alpha: impl Into<Factor>, beta: impl Into<Factor>) -> [Binding; 3] {
    let c = Binding { slot: matmul::slot::C, place: c, alpha: alpha.into(), beta: beta.into() };
    [Binding::plain(matmul::slot::A, a), Binding::plain(matmul::slot::B, b), c]
}

/// One layer, as the kernels of its steps see it.
pub(super) struct Layer<'a> {
    pub problem: &'a RnnProblem,
    pub index: usize,
    pub table: Place,
    /// The hidden and the cell state of each example, or their gradients.
    pub states: [Matrix; 2],
    /// The layer's outputs, or their gradient.
    pub out: Matrix,
    pub gates: Matrix,
}

impl Layer<'_> {
    /// A kernel with all that `recurrent.h` needs but `hidden`.
    pub fn kernel(&self, name: &'static str, text: &'static str) -> KernelLaunch {
        let Self { problem, index, table, states, out, gates } = *self;
        let RnnProblem { network, dtype, pass, steps, batch, .. } = *problem;
        let (real, saved, is_backward) = (dtype.accumulator(), problem.saved(index), pass == Pass::BackwardData);
        // What a pass lacks is never touched, but needs some address.
        let saved_rows = |rows: Rows, dtype| match pass != Pass::Inference && rows.pitch > 0 {
            true => Matrix::saved(rows, dtype),
            false => Matrix { dtype, ..gates },
        };
        let mut matrices = vec![
            ("state", states[0]),
            ("carried", if states[1].pitch > 0 { states[1] } else { states[0] }),
            ("out", Matrix { direction: network.outputs(), ..out }),
            ("gates", gates),
            ("cells", saved_rows(saved.cells, real)),
            ("previous", saved_rows(saved.previous, dtype)),
            ("middle", saved_rows(if is_backward { saved.output_gradients } else { saved.unprojected }, dtype)),
        ];
        let bias = |which: usize, bias| if network.biases[which] { parameter(problem, index, bias) } else { gates };
        matrices.extend(match is_backward {
            true => [("gate_gradients", saved.gate_gradients), ("state_gradients", saved.state_gradients)]
                .map(|(name, rows)| (name, saved_rows(rows, dtype))),
            false => {
                [("input_bias", bias(0, RnnParameter::InputBias)), ("state_bias", bias(1, RnnParameter::StateBias))]
            }
        });
        let dropout = problem.dropout.filter(|_| index + 1 < network.layers);
        let launch = KernelLaunch::new(name, text, real)
            .header(DRAWS)
            .header(include_str!("../../kernels/recurrent.h"))
            .define("CELL", format!("{:?}", network.cell).to_uppercase())
            .define("GATES", network.gates())
            .flag("IS_BACKWARD", is_backward)
            .flag("SAVES", pass == Pass::Training)
            .flag("PROJECTS", network.projection.is_some())
            .flag("IS_PACKED", problem.is_packed)
            .flag("HAS_INPUT_BIAS", network.biases[0] && !is_backward)
            .flag("HAS_STATE_BIAS", network.biases[1] && !is_backward)
            .flag("DROPS", dropout.is_some())
            .input("table", DType::I32, table)
            .index("steps", steps)
            .index("batch", batch)
            .index("starts_reversed", network.is_reversed(0).into());
        let launch = dropout.into_iter().fold(launch, |launch, (threshold, kept_scale)| {
            let (launch, width) = (launch.input("key", DType::I32, slot::RESERVE), network.inputs_of(1));
            let launch =
                launch.bits("first_draw", (index * steps * batch * width) as u64).bits("draws_in_row", width as u64);
            launch.bits("threshold", threshold).scalar("kept_scale", kept_scale)
        });
        matrices.into_iter().fold(launch, |launch, (name, matrix)| matrix.bind(launch, name))
    }
}

/// A way to take the examples of a layer through their steps.
pub(super) trait Steps {
    fn add(&self, recipe: &mut Recipe, layer: &Layer<'_>, context: Context<'_>) -> Result<(), String>;
}

/// One side of a copy: strides along times, examples, directions and features.
#[derive(Clone, Copy)]
pub(super) struct Side {
    pub place: Place,
    pub dtype: DType,
    pub strides: [usize; 4],
}

impl Side {
    /// States, whose layers and directions take the place of times.
    pub fn of_states(place: impl Into<Place>, dtype: DType, [layer, example, feature]: [usize; 3]) -> Self {
        Self { place: place.into(), dtype, strides: [layer, example, 0, feature] }
    }
}

/// A copy of `sizes`, or with no source a fill with zeros. An operand that it writes blends, but for the reserve.
pub(super) struct Move {
    pub sizes: [usize; 4],
    pub from: Option<Side>,
    pub to: Side,
    /// What stands in for anything past an example's length.
    pub padding: Option<f64>,
}

impl Move {
    pub fn add(&self, recipe: &mut Recipe, table: Place, context: Context<'_>) {
        let Self { sizes, from, to, padding } = *self;
        let strides = |launch: KernelLaunch, name: &str, side: Side| {
            let each = ["time", "example", "direction", "feature"].into_iter().zip(side.strides);
            each.fold(launch, |launch, (axis, stride)| launch.index(format!("{name}_{axis}"), stride))
        };
        let (alpha, beta) = match to.place.base {
            Base::Operand(slot) if slot != slot::RESERVE => (Factor::Alpha(slot), Factor::Beta(slot)),
            _ => (1.0.into(), 0.0.into()),
        };
        let has_vectors = |Side { place, strides: [time, example, direction, feature], .. }| {
            let is_whole = feature == 1 && context_at(context, &[place]).aligned;
            is_whole && [time, example, direction, sizes[3]].iter().all(|it| it.is_multiple_of(LANES))
        };
        let lanes = if from.into_iter().chain([to]).all(has_vectors) { LANES } else { 1 };
        let count = sizes.iter().product::<usize>() / lanes;
        let launch =
            KernelLaunch::new("rnn_move", include_str!("../../kernels/portable/rnn_move.cl"), to.dtype.accumulator())
                .input("table", DType::I32, table)
                .output("to", to.dtype, to.place)
                .blend_factors("to", alpha, beta)
                .flag("HAS_SOURCE", from.is_some())
                .flag("MASKS", padding.is_some())
                .scalar("padding", padding.unwrap_or(0.0))
                .index("count", count)
                .divisor("examples", sizes[1])
                .divisor("directions", sizes[2])
                .define("LANES", lanes)
                .divisor("vectors", sizes[3] / lanes)
                .cover(count, 256);
        let launch =
            from.into_iter().fold(launch, |it, from| strides(it.input("from", from.dtype, from.place), "from", from));
        let seconds = context.device.memory_seconds((3 * count * lanes * to.dtype.size()) as f64);
        recipe.run.push(strides(launch, "to", to), seconds);
    }
}
