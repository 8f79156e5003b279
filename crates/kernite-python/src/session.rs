//! ONNX sessions. `python/kernite/_session.py` gives them ONNX Runtime's form.

#![allow(unsafe_code)]

use std::collections::BTreeMap;
use std::path::PathBuf;

use kernite::{Device, DeviceKind};
use kernite_onnx::{Array, Dimension, ElementType, Input, ModelFile, ValueInfo};
use pyo3::prelude::*;
use pyo3::pybacked::{PyBackedBytes, PyBackedStr};
use pyo3::types::PyBytes;

use crate::buffer::host_array;
use crate::dlpack::Foreign;
use crate::error::{Result, invalid};
use crate::tensor::Tensor;

/// An input's name, its element type, its sizes, and an object that has its row-major bytes.
type HostInput<'py> = (PyBackedStr, PyBackedStr, Vec<usize>, Bound<'py, PyAny>);

/// An input's name, and its DLPack capsule.
type ForeignInput<'py> = (PyBackedStr, Bound<'py, PyAny>);

/// A name, an element type, and for each axis its size or else its name.
type Declared<'a> = (&'a str, Option<&'static str>, Option<Vec<(Option<usize>, &'a str)>>);

#[pyclass(frozen)]
pub struct Session {
    session: kernite_onnx::Session,
    is_serial: bool,
}

/// Runs `work` on this thread alone if `is_serial`.
///
/// # Safety
/// The plans that it makes or runs are those of one session, for which `is_serial` never changes.
unsafe fn threaded<T>(is_serial: bool, work: impl FnOnce() -> T) -> T {
    // SAFETY: one call is numbered 0, and the plans stay with one count, as this function requires.
    if is_serial { unsafe { kernite::with_threads(1, |body| body(0), work) } } else { work() }
}

/// The name that `name` opens as, such as `cuda:0`.
#[pyfunction]
pub fn open_device(py: Python<'_>, name: &str) -> Result<String> {
    Ok(py.detach(|| Device::open(name))?.name().into())
}

#[pymethods]
impl Session {
    #[new]
    fn new(model: &Bound<'_, PyAny>, device: &str, precision: &str, is_serial: bool) -> Result<Self> {
        let (py, precision) = (model.py(), precision.parse()?);
        let file = if let Ok(bytes) = model.cast::<PyBytes>() {
            let bytes = PyBackedBytes::from(bytes.clone());
            py.detach(|| ModelFile::from_bytes(bytes))
        } else {
            let path: PathBuf = model.extract()?;
            py.detach(|| ModelFile::open(path))
        }?;
        let open = || kernite_onnx::Session::new(&Device::open(device)?, file, precision);
        // SAFETY: this is the session's first work.
        Ok(Self { session: py.detach(|| unsafe { threaded(is_serial, open) })?, is_serial })
    }

    fn device(&self) -> &str {
        self.session.device().name()
    }

    /// The `CUstream` on which device tensors are read.
    fn stream(&self) -> Option<usize> {
        self.session.device().stream().as_cuda().map(|stream| stream.expose_provenance())
    }

    fn inputs(&self) -> Vec<Declared<'_>> {
        self.session.inputs().iter().map(declared).collect()
    }

    fn outputs(&self) -> Vec<Declared<'_>> {
        self.session.outputs().iter().map(declared).collect()
    }

    fn metadata(&self) -> (&str, &str, &str, i64, &BTreeMap<String, String>) {
        let notes = self.session.metadata();
        (&notes.producer, &notes.graph_name, &notes.description, notes.version, &notes.properties)
    }

    /// All the outputs. They stay on a CUDA device if `stay` is set, and are otherwise on the host.
    fn run(
        &self,
        py: Python<'_>,
        host: Vec<HostInput<'_>>,
        foreign: Vec<ForeignInput<'_>>,
        stay: bool,
    ) -> Result<Vec<Tensor>> {
        let (session, device) = (&self.session, self.session.device());
        let array = |(_, element, sizes, object): &HostInput<'_>| {
            let element =
                ElementType::from_name(element).ok_or_else(|| invalid(format!("an input holds {}", &**element)))?;
            host_array(element, sizes, object)
        };
        // These outlive the run, so that the last hold on each of Python's objects ends with the GIL held.
        let arrays = host.iter().map(array).collect::<Result<Vec<Array>>>()?;
        let tensors = foreign.iter().map(|(name, capsule)| self.foreign(name, capsule)).collect::<Result<Vec<_>>>()?;
        let mut inputs = Vec::from_iter(host.iter().zip(&arrays).map(|(given, array)| (&*given.0, Input::from(array))));
        for ((name, _), tensor) in foreign.iter().zip(&tensors) {
            inputs.push((name, tensor.view()?.into()));
        }
        let work = || match stay && device.kind() == DeviceKind::Cuda {
            true => session.run_on_device(device.stream(), inputs)?.into_iter().map(Tensor::on_device).collect(),
            false => Ok(session.run(inputs)?.into_iter().map(Tensor::on_host).collect()),
        };
        // SAFETY: the work is this session's.
        py.detach(|| unsafe { threaded(self.is_serial, work) })
    }
}

impl Session {
    /// A view has only its stored type, so the true one is checked here.
    fn foreign<'a>(&self, name: &str, capsule: &'a Bound<'_, PyAny>) -> Result<Foreign<'a>> {
        let tensor = Foreign::new(name, capsule, self.session.device())?;
        let differs =
            |info: &&ValueInfo| info.name == name && info.element_type.is_some_and(|own| own != tensor.element);
        match self.session.inputs().iter().find(differs) {
            Some(info) => Err(invalid(format!("the input {name:?} is {}; expected {info}", tensor.element))),
            None => Ok(tensor),
        }
    }
}

fn declared(info: &ValueInfo) -> Declared<'_> {
    let shape = info.shape.as_ref().map(|shape| {
        Vec::from_iter(shape.iter().map(|axis| match axis {
            Dimension::Fixed(size) => (Some(*size), ""),
            Dimension::Free(name) => (None, name.as_str()),
        }))
    });
    (&info.name, info.element_type.map(ElementType::name), shape)
}
