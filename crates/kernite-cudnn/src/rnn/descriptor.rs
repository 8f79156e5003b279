//! The descriptor of a network, and where its weights lie.

use std::ffi::{c_int, c_uint};
use std::sync::OnceLock;

use kernite::op::{self, RnnCell, RnnDirection, RnnParameter};
use kernite::{DType, TensorDesc};

use crate::dropout::Dropout;
use crate::ffi::{Data, In, Out, Owned, at_least, flag, lifecycle, store, variant};
use crate::handle::Handle;
use crate::operands::Operand;
use crate::shape::{Shape, dtype, type_code};
use crate::status::{Result, Status, failure, guard, require};

/// By `cudnnRNNMode_t`, with the number of gates.
const CELLS: [(RnnCell, usize); 4] = [(RnnCell::Relu, 1), (RnnCell::Tanh, 1), (RnnCell::Lstm, 4), (RnnCell::Gru, 3)];

/// By `cudnnRNNBiasMode_t`: the input's, and the state's.
const BIASES: [(bool, bool); 4] = [(false, false), (true, false), (true, true), (false, true)];

const FMA_MATH: c_int = 3;
const PROJECTION_ID: usize = 8;

#[derive(Default)]
pub struct Network {
    settings: Option<Settings>,
    /// Worked out once, since PyTorch asks for each part 100 times in every backward pass.
    parts: OnceLock<Parts>,
}

/// The bytes of all the weights, and the matrix and the bias of each id of each layer and direction.
struct Parts {
    bytes: usize,
    pairs: Vec<[Part; 2]>,
}

/// A shape and its offset in bytes, unless the network lacks it.
type Part = Option<(Shape, usize)>;

#[derive(Clone, Copy)]
pub struct Settings {
    pub rnn: op::Rnn,
    pub dtype: DType,
    pub directions: usize,
    /// The widths of the hidden state and of the cell's, which is 0 outside an LSTM.
    pub widths: [usize; 2],
    pub layers: usize,
    /// As the dropout descriptor was when this one was set, if it drops anything.
    pub dropout: Option<Dropout>,
    gates: usize,
    hidden: usize,
    /// The setter's other arguments, in its order.
    given: ([c_int; 11], usize, c_uint),
}

impl In<Network> {
    pub fn settings(&self) -> Result<&Settings> {
        let network = self.get("the RNN descriptor")?;
        network.settings.as_ref().ok_or_else(|| failure!(BAD_PARAM, "the RNN descriptor has not been set"))
    }
}

impl Settings {
    pub fn weights(&self, name: &'static str, data: Data, bytes: usize) -> Result<Operand> {
        let desc = self.rnn.weights(self.dtype)?;
        require!(bytes >= desc.span_bytes(), "{name} has {bytes} bytes, but {} are needed", desc.span_bytes());
        Operand::new(name, &desc, data)
    }

    fn ids(&self) -> usize {
        2 * self.gates + usize::from(self.widths[1] > 0)
    }

    fn parts(&self) -> Result<Parts> {
        let pair = |index: usize| {
            let (layer, id) = (index / self.ids(), index % self.ids());
            let of_gate = |parameter| self.part(layer, parameter, Some(id % self.gates));
            Ok(match id {
                PROJECTION_ID => [self.part(layer, RnnParameter::Projection, None)?, None],
                _ if id < self.gates => [of_gate(RnnParameter::InputMatrix)?, of_gate(RnnParameter::InputBias)?],
                _ => [of_gate(RnnParameter::StateMatrix)?, of_gate(RnnParameter::StateBias)?],
            })
        };
        let pairs = (0..self.layers * self.directions * self.ids()).map(pair).collect::<Result<_>>()?;
        Ok(Parts { bytes: self.rnn.weights(self.dtype)?.span_bytes(), pairs })
    }

    /// One gate's part of a parameter as `[1, rows, columns]`. `None` has all its rows.
    fn part(&self, layer: usize, parameter: RnnParameter, gate: Option<usize>) -> Result<Part> {
        let (all, start) =
            self.rnn.parameter(self.dtype, layer / self.directions, layer % self.directions, parameter)?;
        if all.is_empty() {
            return Ok(None);
        }
        let (rows, columns) = (gate.map_or(all.sizes()[0], |_| self.hidden), all.len() / all.sizes()[0]);
        let shape = Shape::contiguous(&TensorDesc::new(self.dtype, &[1, rows, columns])?)?;
        Ok(Some((shape, (start + gate.unwrap_or(0) * rows * columns) * self.dtype.size())))
    }
}

lifecycle!(Network: cudnnCreateRNNDescriptor, cudnnDestroyRNNDescriptor);

/// Every algorithm is the cost model's best engine, and sums are kept in f32 or f64 whatever the precision.
#[unsafe(no_mangle)]
extern "C" fn cudnnSetRNNDescriptor_v8(
    network: Owned<Network>,
    algorithm: c_int,
    cell_mode: c_int,
    bias_mode: c_int,
    direction_mode: c_int,
    input_mode: c_int,
    data_type: c_int,
    precision: c_int,
    math: c_int,
    inputs: c_int,
    hidden: c_int,
    projection: c_int,
    layers: c_int,
    dropout: In<Dropout>,
    flags: c_uint,
) -> Status {
    guard(|| {
        let codes = [
            algorithm,
            cell_mode,
            bias_mode,
            direction_mode,
            input_mode,
            precision,
            math,
            inputs,
            hidden,
            projection,
            layers,
        ];
        let given = (codes, dropout.optional().map_or(0, |it| std::ptr::from_ref(it).expose_provenance()), flags);
        variant("algo", algorithm, 4)?;
        let (cell, gates) = CELLS[variant("cellMode", cell_mode, 4)? as usize];
        let (input_bias, state_bias) = BIASES[variant("biasMode", bias_mode, 4)? as usize];
        require!(NOT_SUPPORTED: !flag("inputMode", input_mode)?, "inputMode is SKIP_INPUT; expected LINEAR_INPUT");
        let (is_both, (dtype, _)) =
            (flag("dirMode", direction_mode)?, (dtype("dataType", data_type)?, dtype("mathPrec", precision)?));
        require!(NOT_SUPPORTED: dtype.is_float(), "dataType is {dtype}; expected float, double, half or bfloat16");
        let (hidden, layers) = (at_least("hiddenSize", hidden, 1)?, at_least("numLayers", layers, 1)?);
        let projection =
            Some(at_least("projSize", projection, 0)?).filter(|&outputs| outputs != 0 && outputs != hidden);
        let dropout = dropout.optional().copied().filter(|dropout| dropout.probability() > 0.0 && layers > 1);
        let rnn = op::Rnn::new(cell, at_least("inputSize", inputs, 1)?, hidden)
            .layers(layers)
            .direction(if is_both { RnnDirection::Both } else { RnnDirection::Forward })
            .biases(input_bias, state_bias)
            .dropout(dropout.map_or(0.0, |dropout| dropout.probability()))
            .allow_tf32(variant("mathType", math, 4)? != FMA_MATH);
        let rnn = projection.into_iter().fold(rnn, op::Rnn::projection);
        rnn.weights(dtype)?;
        let (directions, widths) =
            (1 + usize::from(is_both), [projection.unwrap_or(hidden), hidden * usize::from(cell == RnnCell::Lstm)]);
        let settings = Settings { rnn, dtype, directions, widths, layers, dropout, gates, hidden, given };
        network.set(Network { settings: Some(settings), parts: OnceLock::new() })
    })
}

/// Any result may be null.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNDescriptor_v8(
    network: In<Network>,
    algorithm: Out<c_int>,
    cell_mode: Out<c_int>,
    bias_mode: Out<c_int>,
    direction_mode: Out<c_int>,
    input_mode: Out<c_int>,
    data_type: Out<c_int>,
    precision: Out<c_int>,
    math: Out<c_int>,
    inputs: Out<c_int>,
    hidden: Out<c_int>,
    projection: Out<c_int>,
    layers: Out<c_int>,
    dropout: Out<usize>,
    flags: Out<c_uint>,
) -> Status {
    guard(|| {
        let &Settings { dtype, given: (codes, address, bits), .. } = network.settings()?;
        let places = [
            algorithm,
            cell_mode,
            bias_mode,
            direction_mode,
            input_mode,
            precision,
            math,
            inputs,
            hidden,
            projection,
            layers,
        ];
        places.iter().zip(codes).for_each(|(place, code)| place.write_if_wanted(code));
        data_type.write_if_wanted(type_code(dtype));
        dropout.write_if_wanted(address);
        flags.write_if_wanted(bits);
        Ok(())
    })
}

fn set_clip(network: &In<Network>, mode: c_int, bounds: [f64; 2]) -> Result {
    network.get("the RNN descriptor")?;
    let clips = flag("clipMode", mode)? && bounds != [f64::NEG_INFINITY, f64::INFINITY];
    require!(NOT_SUPPORTED: !clips, "Kernite does not clip an LSTM's cell");
    Ok(())
}

fn get_clip(network: &In<Network>, modes: &[Out<c_int>], [least, most]: [Out<f64>; 2]) -> Result {
    network.get("the RNN descriptor")?;
    modes.iter().for_each(|mode| mode.write_if_wanted(0));
    least.write_if_wanted(f64::NEG_INFINITY);
    most.write_if_wanted(f64::INFINITY);
    Ok(())
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRNNSetClip_v8(network: In<Network>, mode: c_int, _nan: c_int, least: f64, most: f64) -> Status {
    guard(|| set_clip(&network, mode, [least, most]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRNNSetClip_v9(network: In<Network>, mode: c_int, least: f64, most: f64) -> Status {
    guard(|| set_clip(&network, mode, [least, most]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRNNGetClip_v8(
    network: In<Network>,
    mode: Out<c_int>,
    nan: Out<c_int>,
    least: Out<f64>,
    most: Out<f64>,
) -> Status {
    guard(|| get_clip(&network, &[mode, nan], [least, most]))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnRNNGetClip_v9(network: In<Network>, mode: Out<c_int>, least: Out<f64>, most: Out<f64>) -> Status {
    guard(|| get_clip(&network, &[mode], [least, most]))
}

/// Kernels are compiled when they first run.
#[unsafe(no_mangle)]
extern "C" fn cudnnBuildRNNDynamic(handle: In<Handle>, network: In<Network>, batch: c_int) -> Status {
    guard(|| handle.open().and(network.settings()).and(at_least("miniBatch", batch, 1)).map(drop))
}

#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightSpaceSize(handle: In<Handle>, network: In<Network>, size: Out<usize>) -> Status {
    guard(|| {
        let settings = handle.open().and(network.settings())?;
        store!(size = settings.rnn.weights(settings.dtype)?.span_bytes())
    })
}

/// It only adds offsets to `weights`, which need not be memory at all. Any result may be null, and a part that the
/// network lacks has a null address.
#[unsafe(no_mangle)]
extern "C" fn cudnnGetRNNWeightParams(
    handle: In<Handle>,
    network: In<Network>,
    layer: c_int,
    size: usize,
    weights: Data,
    id: c_int,
    matrix_desc: Owned<Shape>,
    matrix: Out<Data>,
    bias_desc: Owned<Shape>,
    bias: Out<Data>,
) -> Status {
    guard(|| {
        let (settings, known) = (handle.open().and(network.settings())?, &network.get("the RNN descriptor")?.parts);
        let Parts { bytes, pairs } = match known.get() {
            Some(parts) => parts,
            None => settings.parts().map(|parts| known.get_or_init(|| parts))?,
        };
        require!(size >= *bytes, "the weight space has {size} bytes, but {bytes} are needed");
        let layer = variant("pseudoLayer", layer, (settings.layers * settings.directions) as c_int)? as usize;
        let pair = &pairs[layer * settings.ids() + variant("linLayerID", id, settings.ids() as c_int)? as usize];
        for (part, (desc, address)) in pair.iter().zip([(matrix_desc, matrix), (bias_desc, bias)]) {
            let (shape, data) = part.map_or_else(Default::default, |(shape, offset)| (shape, weights.plus(offset)));
            desc.set_if_wanted(shape);
            address.write_if_wanted(data);
        }
        Ok(())
    })
}
