//! A model, ready to run on one device.

use std::fmt;
use std::path::Path;
use std::time::Duration;

use bytes::Bytes;
use kernite::{Device, Stream, Tensor, View};

use crate::array::{Array, Value};
use crate::element::ElementType;
use crate::error::{Result, ensure, error};
use crate::graph::Model;
use crate::info::{Dimension, Metadata, ValueInfo};
use crate::interpret::Interpreter;
use crate::program::{Held, Run, Timing};
use crate::read::{self, Files};
use crate::runtime::{Precision, Runtime};
use crate::{memory, simplify, specialise};

/// A model that has been read and checked, but has no device yet.
pub struct ModelFile {
    model: Model,
    files: Files,
}

impl ModelFile {
    /// Reads a file, and any external data beside it. They must not be changed in place while a session uses them.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        read::from_path(path.as_ref()).map(|(model, files)| Self { model, files })
    }

    /// Reads a model that has no external data, and keeps `bytes` for its weights.
    pub fn from_bytes(bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        read::from_bytes(Bytes::from_owner(bytes)).map(|(model, files)| Self { model, files })
    }

    /// What a run must be given.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.model.inputs
    }

    /// What a run gives, in order.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.model.outputs
    }

    /// Its notes on itself.
    pub fn metadata(&self) -> &Metadata {
        &self.model.metadata
    }

    /// The operators that it uses and Kernite lacks, in alphabetical order.
    pub fn unsupported_operators(&self) -> Vec<String> {
        specialise::unsupported_operators(&self.model.graph).into_iter().collect()
    }
}

/// One input of a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Input<'a> {
    /// An array on the host.
    Array(Array),
    /// A tensor with any strides, on the session's device or the CPU. Its type is the [stored](ElementType::stored) one.
    View(View<'a>),
}

impl From<Array> for Input<'_> {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}

impl From<&Array> for Input<'_> {
    fn from(array: &Array) -> Self {
        Self::Array(array.clone())
    }
}

impl<'a> From<View<'a>> for Input<'a> {
    fn from(view: View<'a>) -> Self {
        Self::View(view)
    }
}

/// The time of one kernel, or of one operator that ran on the host.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct StepTime {
    /// The operator of its main node. Those that were fused with it have no step of their own.
    pub operator: String,
    /// That node's name.
    pub node: String,
    /// The engine, and the shapes that it was given.
    pub detail: String,
    /// With a wait for the device after it.
    pub time: Duration,
}

/// A model on one device. Threads may share it, and then share its weights.
///
/// The first run with each set of input shapes plans for them, and on a GPU compiles what it needs.
pub struct Session {
    interpreter: Interpreter,
}

impl Session {
    /// The model in a file, at its own precision.
    pub fn open(device: &Device, path: impl AsRef<Path>) -> Result<Self> {
        Self::new(device, ModelFile::open(path)?, Precision::F32)
    }

    /// The model in `bytes`, at its own precision.
    pub fn from_bytes(device: &Device, bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::new(device, ModelFile::from_bytes(bytes)?, Precision::F32)
    }

    /// Simplifies the model. One error lists all the operators that it uses and Kernite lacks.
    pub fn new(device: &Device, file: ModelFile, precision: Precision) -> Result<Self> {
        let lacking = file.unsupported_operators();
        ensure!(Unsupported: lacking.is_empty(), "the model has unsupported operators: {}", lacking.join(", "));
        let (mut model, runtime) = (file.model, Runtime::new(device, precision, file.files)?);
        runtime.files.check_unchanged()?;
        simplify::simplify(&mut model, &runtime);
        Ok(Self { interpreter: Interpreter::new(model, runtime) })
    }

    /// The device that it runs on.
    pub fn device(&self) -> &Device {
        &self.interpreter.runtime.device
    }

    /// What a run must be given.
    pub fn inputs(&self) -> &[ValueInfo] {
        &self.interpreter.model.inputs
    }

    /// What a run gives, in order.
    pub fn outputs(&self) -> &[ValueInfo] {
        &self.interpreter.model.outputs
    }

    /// The model's notes on itself.
    pub fn metadata(&self) -> &Metadata {
        &self.interpreter.model.metadata
    }

    /// All the [outputs](Self::outputs), from each input under its name. Views are read on the device's default stream.
    pub fn run<'a, N: AsRef<str>, I: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (N, I)>,
    ) -> Result<Vec<Array>> {
        let inputs = self.sorted(inputs, self.device().stream())?;
        self.interpreter.with_run(|run| self.arrays(run, inputs))
    }

    /// As `run`, with outputs that stay on the device, each row-major and with its type in the model.
    ///
    /// Views are read after the work on `stream`. The outputs are complete when it returns.
    pub fn run_on_device<'a, N: AsRef<str>, I: Into<Input<'a>>>(
        &self,
        stream: &Stream,
        inputs: impl IntoIterator<Item = (N, I)>,
    ) -> Result<Vec<(ElementType, Tensor)>> {
        let (inputs, runtime) = (self.sorted(inputs, stream)?, &self.interpreter.runtime);
        self.interpreter.with_run(|run| {
            let outputs = self.interpreter.run(run, inputs, false)?;
            let tensors = outputs.into_iter().map(|held| held.into_tensor(runtime, run.stream())).collect();
            run.stream().synchronize()?;
            tensors
        })
    }

    /// Runs one step at a time, and gives the time of each.
    pub fn profile<'a, N: AsRef<str>, I: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (N, I)>,
    ) -> Result<Vec<StepTime>> {
        let inputs = self.sorted(inputs, self.device().stream())?;
        let timings = self.interpreter.with_run(|run| {
            run.timings = Some(Vec::new());
            self.arrays(run, inputs).map(|_| run.timings.take().unwrap_or_default())
        })?;
        let step = |Timing { label, detail, time }| StepTime {
            operator: label.operator.clone(),
            node: label.name.clone(),
            detail,
            time,
        };
        Ok(timings.into_iter().map(step).collect())
    }

    fn arrays(&self, run: &mut Run, inputs: Vec<Held>) -> Result<Vec<Array>> {
        let outputs = self.interpreter.run(run, inputs, true)?;
        let array = |(held, info): (Held, &ValueInfo)| {
            held.into_value(run.stream())?.array().cloned().map_err(|fault| fault.within(&info.name))
        };
        outputs.into_iter().zip(self.outputs()).map(array).collect()
    }

    /// The inputs in the model's order, checked against what it declares.
    fn sorted<'a, N: AsRef<str>, I: Into<Input<'a>>>(
        &self,
        inputs: impl IntoIterator<Item = (N, I)>,
        stream: &Stream,
    ) -> Result<Vec<Held>> {
        let names = || Vec::from_iter(self.inputs().iter().map(|info| &info.name));
        let mut sorted = vec![None; self.inputs().len()];
        for (name, input) in inputs {
            let name = name.as_ref();
            let position = self.inputs().iter().position(|info| info.name == name);
            let position = position.ok_or_else(|| error!("the model has no input {name:?}; it takes {:?}", names()))?;
            let held = self.held(&self.inputs()[position], input.into(), stream)?;
            ensure!(sorted[position].replace(held).is_none(), "the input {name:?} is given twice");
        }
        let each = sorted.into_iter().zip(self.inputs());
        each.map(|(held, info)| held.ok_or_else(|| error!("an input is missing; expected {info}"))).collect()
    }

    fn held(&self, info: &ValueInfo, input: Input<'_>, stream: &Stream) -> Result<Held> {
        let (element, sizes) = match &input {
            Input::Array(array) => (array.element_type(), array.sizes()),
            Input::View(view) => {
                let declared = info.element_type.filter(|element| element.stored() == view.desc().dtype());
                (declared.unwrap_or(ElementType::of(view.desc().dtype())), view.desc().sizes())
            }
        };
        let fits = |(dimension, size): (&Dimension, &usize)| !matches!(dimension, Dimension::Fixed(own) if own != size);
        let has_shape = |shape: &Vec<_>| shape.len() == sizes.len() && shape.iter().zip(sizes).all(fits);
        ensure!(
            info.element_type.is_none_or(|declared| declared == element) && info.shape.as_ref().is_none_or(has_shape),
            "the input {:?} is {element}{sizes:?}; expected {info}",
            info.name
        );
        let view = match input {
            Input::Array(array) => return Ok(Held::Host(Value::Array(array))),
            Input::View(view) => view,
        };
        let runtime = &self.interpreter.runtime;
        let device = view.device().unwrap_or(&runtime.cpu);
        if *device == runtime.device && !runtime.is_on_host() {
            let tensor = memory::duplicate(view, (device, &runtime.plans), stream)?;
            stream.synchronize()?;
            return Ok(Held::Device(element, tensor.into()));
        }
        let array = match view.desc().is_contiguous() {
            true => memory::download(view, element, device.stream())?,
            false => {
                let copy = memory::duplicate(view, (device, &runtime.plans), device.stream())?;
                memory::download(copy.view(), element, device.stream())?
            }
        };
        Ok(Held::Host(Value::Array(array)))
    }
}

impl fmt::Debug for ModelFile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "ModelFile({} nodes)", self.model.graph.nodes.len())
    }
}

impl fmt::Debug for Session {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Session({} nodes on {})", self.interpreter.model.graph.nodes.len(), self.device().name())
    }
}
