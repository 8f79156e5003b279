//! Recurrent networks.

mod bulk;
mod network;
mod phases;
mod problem;

pub(crate) use bulk::Bulk;
pub(crate) use network::Network;
pub use network::{RnnCell, RnnDirection, RnnParameter};
pub(crate) use phases::{Phase, Stage};
pub(crate) use problem::{Pass, RnnProblem, Rows, Saved, pitch, slot};

use super::spec::{Parameters, Role, Spec, is_float, is_index, operation, same_shape};
use super::{Dropout, Problem};
use crate::error::{Result, ensure};
use crate::{DType, TensorDesc};

/// The most steps of all examples together, so that a row's number fits an i32.
const MAX_ROWS: usize = 1 << 30;

/// The most rows times layers times the widest of them. Buffers that are some multiple of it do not overflow.
const MAX_ACTIVATIONS: u128 = 1 << 44;

/// A recurrent network, and the form of the batch that it runs on.
///
/// | Operand | Sizes |
/// |---|---|
/// | `x` | `[steps, batch, inputs]`, or `[rows, inputs]` if [packed](Self::packed) |
/// | `y` | `[steps, batch, directions, outputs]`, or `[rows, directions, outputs]` |
/// | Hidden states | `[layers * directions, batch, outputs]` |
/// | An LSTM's cell states | `[layers * directions, batch, hidden]` |
/// | `weights` | One contiguous axis, in cuDNN's order: see [`parameter`](Self::parameter) |
///
/// `outputs` is the projection's width, or else `hidden`. All but the weights may have any strides.
///
/// ```
/// use kernite::op::{Rnn, RnnCell};
/// use kernite::{DType, Device, TensorDesc, View, ViewMut};
///
/// // A running sum: h = max(1 x + 1 h, 0).
/// let rnn = Rnn::new(RnnCell::Relu, 1, 1).biases(false, false);
/// let x = TensorDesc::new(DType::F32, &[3, 1, 1])?;
/// let (inference, mut sums) = (rnn.inference(&x)?, [0.0f32; 3]);
/// let weights = View::from_slice(&rnn.weights(DType::F32)?, &[1.0f32, 1.0])?;
/// let (x, y) = (View::from_slice(&x, &[1.0f32, 2.0, 3.0])?, ViewMut::from_slice(inference.output(), &mut sums)?);
/// Device::open("cpu")?.plan(&inference)?.run(x, weights, None, (None, None), y, (None, None))?;
/// assert_eq!(sums, [1.0, 3.0, 6.0]);
/// # Ok::<(), kernite::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq)]
#[must_use]
pub struct Rnn {
    network: Network,
    dropout: f64,
    padding: f64,
    tf32: bool,
    lengths: Option<TensorDesc>,
    /// The most steps of a packed example.
    packed: Option<usize>,
    initial: [Option<TensorDesc>; 2],
    last: [Option<TensorDesc>; 2],
}

operation! {
    /// The forward pass of an [`Rnn`], without dropout. Its weights are a constant, which a plan can pack.
    RnnInference
}

operation! {
    /// The forward pass of an [`Rnn`], which also fills the reserve for the backward ones.
    ///
    /// With dropout it takes a state of two i64, as [`Dropout`] does, and adds 1 to its count.
    RnnTraining
}

operation! {
    /// The gradients of `x` and of the initial states, from those of `y` and of the last states.
    ///
    /// It takes the reserve that [`RnnTraining`] filled on the same device, and adds what [`RnnBackwardWeights`] needs.
    /// It may run again on the same reserve.
    RnnBackwardData
}

operation! {
    /// The gradient of the weights, from the reserve that [`RnnBackwardData`] left.
    RnnBackwardWeights
}

impl RnnTraining {
    /// The shape of the reserve, whose contents are the device's own affair. It does not blend.
    pub fn reserve(&self) -> &TensorDesc {
        self.0.desc(slot::RESERVE)
    }
}

impl Rnn {
    /// One forward layer of `hidden` units over `inputs` features, with both biases. Each is from 1 to 2^20.
    pub fn new(cell: RnnCell, inputs: usize, hidden: usize) -> Self {
        let direction = RnnDirection::Forward;
        let network = Network { cell, inputs, hidden, projection: None, layers: 1, direction, biases: [true; 2] };
        let (initial, last) = ([None; 2], [None; 2]);
        Self { network, dropout: 0.0, padding: 0.0, tf32: false, lengths: None, packed: None, initial, last }
    }

    /// Stacks up to 1,024 layers. Each takes the outputs of all directions of the one before.
    pub fn layers(self, layers: usize) -> Self {
        Self { network: Network { layers, ..self.network }, ..self }
    }

    /// The way that every layer goes.
    pub fn direction(self, direction: RnnDirection) -> Self {
        Self { network: Network { direction, ..self.network }, ..self }
    }

    /// Multiplies an LSTM's hidden state by a matrix that gives it `outputs` features.
    pub fn projection(self, outputs: usize) -> Self {
        Self { network: Network { projection: Some(outputs), ..self.network }, ..self }
    }

    /// Whether the weights hold a bias for the input's product, and one for the state's.
    pub fn biases(self, input: bool, state: bool) -> Self {
        Self { network: Network { biases: [input, state], ..self.network }, ..self }
    }

    /// In training, drops each output of every layer but the last with `probability`, from 0 to 1.
    pub fn dropout(self, probability: f64) -> Self {
        Self { dropout: probability, ..self }
    }

    /// Lets tensor cores cut f32 operands to TF32's 10 bits of fraction.
    pub fn allow_tf32(self, tf32: bool) -> Self {
        Self { tf32, ..self }
    }

    /// Has runs take each example's length, `[batch]` of i32 or i64, from 0 to the steps of `x`.
    ///
    /// Past it, `x` and `dy` are ignored, `dx` is 0 and `y` is the [`padding`](Self::padding). The CPU refuses a run
    /// with an impossible length. A GPU would have to wait to do so, and gives NaN instead.
    pub fn lengths(self, lengths: &TensorDesc) -> Self {
        Self { lengths: Some(*lengths), packed: None, ..self }
    }

    /// As [`lengths`](Self::lengths), for sequences with no padding, like PyTorch's `PackedSequence`.
    ///
    /// The rows are the first step of every example, then the second of those that have one, and so on. The lengths
    /// must not rise or pass `steps`, and must add up to the rows.
    pub fn packed(self, lengths: &TensorDesc, steps: usize) -> Self {
        Self { lengths: Some(*lengths), packed: Some(steps), ..self }
    }

    /// What `y` holds past each example's length, in place of 0.
    pub fn padding(self, value: f64) -> Self {
        Self { padding: value, ..self }
    }

    /// Has runs take these states to start from, in place of zeros. Backward, it has them give their gradients.
    pub fn initial(self, hidden: Option<&TensorDesc>, cell: Option<&TensorDesc>) -> Self {
        Self { initial: [hidden.copied(), cell.copied()], ..self }
    }

    /// Has runs give the states after each example's last step. Backward, it has them take their gradients.
    pub fn last(self, hidden: Option<&TensorDesc>, cell: Option<&TensorDesc>) -> Self {
        Self { last: [hidden.copied(), cell.copied()], ..self }
    }

    /// The shape of the weights, and of their gradient.
    pub fn weights(&self, dtype: DType) -> Result<TensorDesc> {
        self.network.check()?;
        TensorDesc::new(dtype, &[self.network.weights()])
    }

    /// The shape of a part of the weights and its offset in elements, for [`View::part`](crate::View::part).
    ///
    /// All matrices come first, by layer, then direction, then in the order of [`RnnParameter`]. The biases follow in
    /// the same way, and there are no gaps. A part that this network lacks is empty.
    pub fn parameter(
        &self,
        dtype: DType,
        layer: usize,
        direction: usize,
        parameter: RnnParameter,
    ) -> Result<(TensorDesc, usize)> {
        let (network, layers, directions) = (&self.network, self.network.layers, self.network.directions());
        network.check()?;
        ensure!(layer < layers, "layer is {layer}, but the network has {layers}");
        ensure!(direction < directions, "direction is {direction}, but the network has {directions}");
        let rank = if matches!(parameter, RnnParameter::InputBias | RnnParameter::StateBias) { 1 } else { 2 };
        let [start, step] = network.place(layer, parameter);
        Ok((TensorDesc::new(dtype, &network.sizes(layer, parameter)[..rank])?, start + direction * step))
    }

    /// `y` and the last states.
    pub fn inference(&self, x: &TensorDesc) -> Result<RnnInference> {
        self.forward("rnn inference", Pass::Inference, x)?.checked().map(RnnInference)
    }

    /// `y`, the last states and the reserve.
    pub fn training(&self, x: &TensorDesc) -> Result<RnnTraining> {
        let (spec, state) = (self.forward("rnn training", Pass::Training, x)?, TensorDesc::new(DType::I64, &[2])?);
        let dropping = |spec: Spec| spec.operand(slot::DROPOUT, "dropout_state", &state, Role::PlainOutput);
        spec.when(self.dropout > 0.0, dropping).checked().map(RnnTraining)
    }

    /// `dx`, which has the shape of `x` and by default no gaps.
    pub fn backward_data(&self, x: &TensorDesc, dy: &TensorDesc) -> Result<RnnBackwardData> {
        let spec = self.spec("rnn backward data", Pass::BackwardData, x)?;
        same_shape("dy", dy, &self.output(x)?)?;
        let spec = self.with_inputs(spec, x.dtype())?.input(slot::Y, "dy", dy).output(slot::X, "dx", &x.contiguous());
        let spec = with_states(spec, slot::LAST, ["dhn", "dcn"], self.last, Role::Input);
        let spec = with_states(spec, slot::INITIAL, ["dh0", "dc0"], self.initial, Role::Output);
        spec.checked().map(RnnBackwardData)
    }

    /// `dweights`, summed over the batch whose shape `x` gives.
    pub fn backward_weights(&self, x: &TensorDesc) -> Result<RnnBackwardWeights> {
        let spec = self.spec("rnn backward weights", Pass::BackwardWeights, x)?;
        spec.output(slot::WEIGHTS, "dweights", &self.weights(x.dtype())?).checked().map(RnnBackwardWeights)
    }

    fn forward(&self, name: &'static str, pass: Pass, x: &TensorDesc) -> Result<Spec> {
        let spec = self.with_inputs(self.spec(name, pass, x)?, x.dtype())?;
        let spec = spec.input(slot::X, "x", x).output(slot::Y, "y", &self.output(x)?);
        let spec = with_states(spec, slot::INITIAL, ["h0", "c0"], self.initial, Role::Input);
        Ok(with_states(spec, slot::LAST, ["hn", "cn"], self.last, Role::Output))
    }

    fn with_inputs(&self, spec: Spec, dtype: DType) -> Result<Spec> {
        let spec = spec.constant(slot::WEIGHTS, "weights", &self.weights(dtype)?);
        Ok(self.lengths.iter().fold(spec, |spec, lengths| spec.input(slot::LENGTHS, "lengths", lengths)))
    }

    fn output(&self, x: &TensorDesc) -> Result<TensorDesc> {
        let features = [self.network.directions(), self.network.outputs()];
        TensorDesc::new(x.dtype(), &[&x.sizes()[..x.rank() - 1], &features].concat())
    }

    /// Checks everything, and starts a spec with the reserve.
    fn spec(&self, name: &'static str, pass: Pass, x: &TensorDesc) -> Result<Spec> {
        let Self { network, dropout, lengths, padding, .. } = *self;
        network.check()?;
        is_float("x", x)?;
        ensure!((0.0..=1.0).contains(&dropout), "dropout is {dropout}; expected 0 to 1");
        let can_train = network.cell != RnnCell::GruResetFirst;
        ensure!(Unsupported: can_train || pass == Pass::Inference, "the cell GruResetFirst is for inference only");
        let [steps, batch, rows] = self.extent(x)?;
        let threshold = (dropout * 2f64.powi(32)).round() as u64;
        let problem = RnnProblem {
            pass,
            network,
            dtype: x.dtype(),
            tf32: self.tf32 && x.dtype() == DType::F32,
            steps,
            batch,
            rows,
            is_packed: self.packed.is_some(),
            lengths,
            padding,
            dropout: (dropout > 0.0 && pass != Pass::Inference).then(|| (threshold, Dropout::kept_scale(dropout))),
            x: [0; 4],
            y: [0; 4],
            initial: [None; 2],
            last: [None; 2],
        };
        for (when, states) in [("initial", self.initial), ("last", self.last)] {
            for ((which, state), width) in ["hidden", "cell"].into_iter().zip(states).zip(problem.state_widths()) {
                let Some(state) = state else { continue };
                ensure!(width > 0, "only an LSTM has a cell state, but the cell is {:?}", network.cell);
                let like = TensorDesc::new(x.dtype(), &[network.layers * network.directions(), batch, width])?;
                same_shape(&format!("the {when} {which} state"), &state, &like)?;
            }
        }
        let reserve = TensorDesc::new(x.dtype().accumulator(), &[if rows == 0 { 0 } else { problem.reserve() }])?;
        let role = if pass == Pass::BackwardWeights { Role::Input } else { Role::PlainOutput };
        let reserving = |spec: Spec| spec.operand(slot::RESERVE, "reserve", &reserve, role);
        Ok(Spec::new(name, problem).when(pass != Pass::Inference, reserving))
    }

    /// The steps, the examples and the rows.
    fn extent(&self, x: &TensorDesc) -> Result<[usize; 3]> {
        let (Network { inputs, hidden, layers, .. }, sizes) = (self.network, x.sizes());
        let examples = self.lengths.map_or(0, |lengths| lengths.len());
        let [steps, batch, rows] = match self.packed {
            None => {
                let is_right = sizes.len() == 3 && sizes[2] == inputs;
                ensure!(is_right, "x has sizes {sizes:?}; expected [steps, batch, {inputs}]");
                [sizes[0], sizes[1], sizes[0] * sizes[1]]
            }
            Some(steps) => {
                ensure!(sizes.len() == 2 && sizes[1] == inputs, "x has sizes {sizes:?}; expected [rows, {inputs}]");
                let (rows, most) = (sizes[0], steps.saturating_mul(examples));
                ensure!(
                    rows <= most,
                    "x has {rows} rows, but {examples} examples of {steps} steps have {most} at most"
                );
                ensure!(rows > 0 || examples == 0, "x has no rows, but there are {examples} examples");
                [steps, examples, rows]
            }
        };
        ensure!(steps > 0, "the sequences have 0 steps; expected at least 1");
        if let Some(lengths) = &self.lengths {
            is_index("lengths", lengths)?;
            ensure!(lengths.sizes() == [batch], "lengths has sizes {:?}; expected [{batch}]", lengths.sizes());
        }
        let most = steps.saturating_mul(batch.max(1));
        ensure!(most <= MAX_ROWS, "{steps} steps of {batch} examples pass the limit of {MAX_ROWS} in all");
        let width = inputs.max(hidden).max(self.network.outputs());
        ensure!(
            most as u128 * (layers * width) as u128 <= MAX_ACTIVATIONS,
            "{steps} steps of {batch} examples in {layers} layers of {width} pass the limit of {MAX_ACTIVATIONS} values"
        );
        Ok([steps, batch, rows])
    }
}

fn with_states(
    spec: Spec,
    slots: [usize; 2],
    names: [&'static str; 2],
    of: [Option<TensorDesc>; 2],
    role: Role,
) -> Spec {
    let present = (0..2).filter_map(|which| Some((which, of[which]?)));
    present.fold(spec, |spec, (which, desc)| spec.operand(slots[which], names[which], &desc, role))
}

/// Its strides are filled in once the layouts are settled.
impl Parameters for RnnProblem {
    fn problem(&self, spec: &Spec) -> Problem {
        let strides = |slot| {
            let mut strides = spec.get(slot).map_or(Vec::new(), |desc| desc.strides().to_vec());
            strides.splice(..0, self.is_packed.then_some(0));
            strides.resize(4, 0);
            [strides[0], strides[1], strides[2], strides[3]]
        };
        let [time, example, feature, _] = strides(slot::X);
        let states = |slots: [usize; 2]| slots.map(|slot| spec.get(slot)?.strides().try_into().ok());
        let (initial, last) = (states(slot::INITIAL), states(slot::LAST));
        Problem::Rnn(Self { x: [time, example, 0, feature], y: strides(slot::Y), initial, last, ..*self })
    }

    fn check_layouts(&self, spec: &Spec) -> Result<()> {
        let weights = spec.desc(slot::WEIGHTS);
        ensure!(weights.is_contiguous(), "dweights is {weights}; expected it contiguous");
        Ok(())
    }

    fn value_of_nothing(&self, slot: usize) -> Option<f64> {
        (slot != slot::DROPOUT).then_some(0.0)
    }
}
