//! A session's output, which NumPy or any taker of DLPack can use where it lies.

#![allow(unsafe_code)]

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use kernite_onnx::{Array, ElementType};
use pyo3::exceptions::PyBufferError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::dlpack::{self, Place};
use crate::error::Result;

/// An output of `InferenceSession.run_on_device`. Give it to `torch.from_dlpack` or its like, which copies nothing.
#[pyclass(frozen, module = "kernite")]
pub struct Tensor {
    element: ElementType,
    sizes: Vec<usize>,
    place: Place,
    /// Its provenance is exposed, since others write through it.
    address: usize,
    owner: Arc<dyn Send + Sync>,
}

impl Tensor {
    pub fn on_host(array: Array) -> Self {
        let (element, sizes, mut bytes) = (array.element_type(), array.sizes().into(), array.into_bytes());
        Self {
            element,
            sizes,
            place: Place::HOST,
            address: bytes.as_mut().as_mut_ptr().expose_provenance(),
            owner: Arc::new(bytes),
        }
    }

    /// An integer type that devices lack comes in the wider one that holds it there.
    pub fn on_device((element, mut tensor): (ElementType, kernite::Tensor)) -> Result<Self> {
        let element = match tensor.desc().dtype().size() {
            size if size == element.size() => element,
            4 => ElementType::I32,
            _ => ElementType::I64,
        };
        let (sizes, place) = (tensor.desc().sizes().into(), Place::of(tensor.device()));
        Ok(Self { element, sizes, place, address: tensor.as_mut_ptr()?.expose_provenance(), owner: Arc::new(tensor) })
    }
}

#[pymethods]
impl Tensor {
    /// The size of each axis.
    #[getter]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, &self.sizes)
    }

    /// The name of its element type in NumPy.
    #[getter]
    fn dtype(&self) -> &'static str {
        self.element.name()
    }

    fn __repr__(&self) -> String {
        format!("kernite.Tensor({}{:?} on {})", self.element, self.sizes, self.place)
    }

    fn __dlpack_device__(&self) -> (i32, i32) {
        (self.place.kind, self.place.index)
    }

    /// The tensor is complete already, so no stream has to wait.
    #[pyo3(signature = (*, stream = None, max_version = None, dl_device = None, copy = None))]
    fn __dlpack__<'py>(
        &self,
        py: Python<'py>,
        stream: Option<i64>,
        max_version: Option<(u32, u32)>,
        dl_device: Option<(i32, i32)>,
        copy: Option<bool>,
    ) -> PyResult<Bound<'py, PyAny>> {
        _ = (stream, max_version);
        if copy == Some(true) || dl_device.is_some_and(|wanted| wanted != self.__dlpack_device__()) {
            return Err(PyBufferError::new_err(
                "a kernite.Tensor is only shared where it lies; copy or move it afterwards",
            ));
        }
        dlpack::capsule(py, (self.pointer(), self.place), self.element, &self.sizes, self.owner.clone())
    }

    /// Its bytes.
    ///
    /// # Safety
    /// Python calls it, with a buffer to fill.
    unsafe fn __getbuffer__(this: Bound<'_, Self>, view: *mut ffi::Py_buffer, flags: c_int) -> PyResult<()> {
        let tensor = this.get();
        if tensor.place != Place::HOST {
            return Err(PyBufferError::new_err(format!("the tensor is on {}", tensor.place)));
        }
        let len = tensor.sizes.iter().product::<usize>() * tensor.element.size();
        // SAFETY: the view takes a reference to this object, which keeps the bytes. Rust no longer reads them.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), tensor.pointer(), len as isize, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}

impl Tensor {
    fn pointer(&self) -> *mut c_void {
        std::ptr::with_exposed_provenance_mut(self.address)
    }
}
