//! What computes a predictor's outputs: an ONNX session, or for what ONNX cannot say, the trainer's own forward pass.

use std::borrow::Cow;
use std::sync::{Mutex, PoisonError};

use kernite::{Device, Recording};
use kernite_onnx::{Array, Dimension, ElementType, ModelFile, Session};

use crate::data::len;
use crate::error::{Result, ensure, error};
use crate::exec::{Mode, Parameters, Pass, Pool, Slot, Tape, stages};
use crate::layer::Kind;
use crate::model::image_desc;
use crate::weights::transposed;
use crate::{Model, Precision, Shape, Weights, onnx};

/// The side of the pictures of a file that takes any.
const USUAL_SIDE: usize = 224;

pub(super) enum Engine {
    Session {
        session: Box<Session>,
        /// The one size of batch that the file takes, if it takes no other.
        fixed_batch: Option<usize>,
    },
    /// Its callers take turns.
    Pass(Box<Mutex<Recorded>>),
}

pub(super) struct Recorded {
    input: Slot,
    output: Slot,
    pass: Recording,
}

impl Engine {
    pub fn new(device: &Device, model: &Model, weights: &Weights, batch: usize, precision: Precision) -> Result<Self> {
        if precision == Precision::F64 || model.graph.nodes.iter().any(|node| matches!(node.kind, Kind::Custom(_))) {
            return Ok(Self::Pass(Box::new(Mutex::new(Recorded::new(device, model, weights, batch, precision)?))));
        }
        let bytes = onnx::encoded(&model.to_proto(weights)?)?;
        Ok(Self::of_file(device, ModelFile::from_bytes(bytes)?, precision)?.0)
    }

    /// And the shape of one input.
    pub fn of_file(device: &Device, file: ModelFile, precision: Precision) -> Result<(Self, Shape)> {
        let precision = match precision {
            Precision::F32 => kernite_onnx::Precision::F32,
            Precision::Tf32 => kernite_onnx::Precision::Tf32,
            Precision::Bf16 => kernite_onnx::Precision::Bf16,
            Precision::F64 => return Err(error!(Settings, "an ONNX model runs in f32, tf32 or bf16, not in f64")),
        };
        let refusal = || {
            let inputs = Vec::from_iter(file.inputs().iter().map(ToString::to_string)).join(", ");
            error!(Model, "it takes [{inputs}]; expected one float32 input of [batch, channels, height, width]")
        };
        let [input] = file.inputs() else { return Err(refusal()) };
        let size = |axis: &Dimension| if let Dimension::Fixed(size) = axis { Some(*size) } else { None };
        let sizes = Vec::from_iter(input.shape.iter().flatten().map(size));
        let (Some(ElementType::F32), &[fixed_batch, channels, height, width]) = (input.element_type, &sizes[..]) else {
            return Err(refusal());
        };
        let shape = [channels.unwrap_or(3), height.unwrap_or(USUAL_SIDE), width.unwrap_or(USUAL_SIDE)];
        Ok((Self::Session { session: Session::new(device, file, precision)?.into(), fixed_batch }, shape))
    }

    /// The outputs for at most a batch of inputs of `shape`, and the shape of each. All are row-major.
    pub fn run(&self, inputs: &[f32], shape @ [channels, height, width]: Shape) -> Result<(Vec<f32>, Shape)> {
        let count = inputs.len() / len(shape);
        let (mut outputs, to) = match self {
            Self::Session { session, fixed_batch } => {
                let (batch, mut inputs) = (fixed_batch.unwrap_or(count), inputs.to_vec());
                inputs.resize(batch * len(shape), 0.0);
                let input = Array::from_vec(&[batch, channels, height, width], inputs)?;
                let outputs = session.run([(&session.inputs()[0].name, input)])?;
                let output = outputs.first().ok_or_else(|| error!(Model, "it has no output"))?;
                let to = match *output.sizes() {
                    [examples, classes] if examples == batch => Some([classes, 1, 1]),
                    [examples, channels, height, width] if examples == batch => Some([channels, height, width]),
                    _ => None,
                };
                let to = to.filter(|_| output.element_type() == ElementType::F32);
                let expected = "expected float32 of [batch, classes] or [batch, channels, height, width]";
                let to = to.ok_or_else(|| error!(Model, "it gives {output}; {expected}"))?;
                (output.elements()?.into_owned(), to)
            }
            Self::Pass(recorded) => {
                let Recorded { input, output, pass } = &*recorded.lock().unwrap_or_else(PoisonError::into_inner);
                input.upload(&transposed(inputs, channels, height * width))?;
                pass.replay()?;
                let to @ [channels, height, width] = [1, 2, 3].map(|axis| output.desc.sizes()[axis]);
                (transposed(&output.download()?, height * width, channels).into_owned(), to)
            }
        };
        ensure!(Model: len(to) > 0, "its output is empty");
        outputs.truncate(count * len(to));
        Ok((outputs, to))
    }
}

impl Recorded {
    fn new(device: &Device, model: &Model, weights: &Weights, batch: usize, precision: Precision) -> Result<Self> {
        let mut graph = model.graph.clone();
        graph.nodes.iter_mut().for_each(|node| node.tuning.frozen = Some(true));
        let parameters = Parameters::new(device, &graph, precision, &*model.adopt(Cow::Borrowed(weights))?)?;
        let (stages, input) = (stages(&graph), image_desc(precision.dtype(), batch, model.input)?);
        let input = Slot::zeros(device, input.dtype(), &[input.len()])?.seen_as(input);
        let queue = |pool: &mut Pool| {
            let mut pass = Pass::new(device, &graph, &parameters, precision, Mode::Predicting, pool, input.clone());
            (0..stages.len()).try_for_each(|index| pass.forward(&stages, index, &mut Tape::default()))?;
            Ok::<_, crate::Error>(pass.output())
        };
        let layout = Pool::measure(device, |pool| queue(pool).map(drop))?;
        let (mut pool, mut output) = (Pool::new(device, [&layout])?, input.clone());
        pool.begin(&layout);
        let pass = device.stream().record(|| queue(&mut pool).map(|recorded| output = recorded))?;
        Ok(Self { input, output, pass })
    }
}
