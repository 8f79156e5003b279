//! A Python object's bytes as an array.

#![allow(unsafe_code)]

use kernite_onnx::{Array, ElementType};
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::Result;

/// An input up to this size is copied. A session may keep one that decides a shape, and its owner may then change it.
const COPIED_BYTES: usize = 4096;

/// PyO3's own buffer asks for a format, which NumPy cannot give for bfloat16.
struct Buffer(Box<ffi::Py_buffer>);

// SAFETY: the bytes may be read from any thread, and the drop takes the GIL.
unsafe impl Send for Buffer {}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        if self.0.len == 0 {
            &[]
        } else {
            // SAFETY: a simple buffer is `len` bytes, which its exporter keeps until it is released.
            unsafe { std::slice::from_raw_parts(self.0.buf.cast(), self.0.len as usize) }
        }
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        // SAFETY: the buffer was got once, and the GIL is held.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&raw mut *self.0) });
    }
}

/// `object` has the elements in row-major order.
pub fn host_array(element: ElementType, sizes: &[usize], object: &Bound<'_, PyAny>) -> Result<Array> {
    let mut raw = Box::new(ffi::Py_buffer::new());
    // SAFETY: the object is live, and the box keeps the buffer in one place.
    if unsafe { ffi::PyObject_GetBuffer(object.as_ptr(), &raw mut *raw, ffi::PyBUF_SIMPLE) } != 0 {
        return Err(PyErr::fetch(object.py()).into());
    }
    let buffer = Buffer(raw);
    Ok(match buffer.as_ref() {
        bytes if bytes.len() <= COPIED_BYTES => Array::from_bytes(element, sizes, bytes.to_vec()),
        _ => Array::from_bytes(element, sizes, buffer),
    }?)
}
