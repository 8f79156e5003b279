//! DLPack's capsules, in the unversioned form that every library gives and takes.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_void};
use std::fmt;
use std::marker::PhantomData;
use std::sync::Arc;

use kernite::{Device, DeviceKind, TensorDesc, View};
use kernite_onnx::ElementType;
use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::{Result, invalid};

/// A capsule has this name until someone takes its tensor over.
const UNUSED: &CStr = c"dltensor";

/// `DLDevice`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
pub struct Place {
    pub kind: i32,
    pub index: i32,
}

impl Place {
    pub const HOST: Self = Self { kind: 1, index: 0 };
    const CUDA: i32 = 2;
    const PINNED_HOST: i32 = 3;

    pub fn of(device: &Device) -> Self {
        let index = device.name().split([':', '@']).nth(1).and_then(|index| index.parse().ok());
        index.filter(|_| device.kind() == DeviceKind::Cuda).map_or(Self::HOST, |index| Self { kind: Self::CUDA, index })
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::HOST => f.write_str("cpu"),
            Self { kind: Self::CUDA, index } => write!(f, "cuda:{index}"),
            Self { kind, .. } => write!(f, "a device of DLPack's type {kind}"),
        }
    }
}

/// `DLDataType`.
#[repr(C)]
#[derive(Clone, Copy, PartialEq)]
struct DataType {
    code: u8,
    bits: u8,
    lanes: u16,
}

impl DataType {
    fn of(element: ElementType) -> Self {
        use ElementType::*;
        let code = match element {
            I8 | I16 | I32 | I64 => 0,
            U8 | U16 | U32 | U64 => 1,
            BF16 => 4,
            Bool => 6,
            _ => 2,
        };
        Self { code, bits: 8 * element.size() as u8, lanes: 1 }
    }
}

/// `DLManagedTensor`, with its `DLTensor` written out.
#[repr(C)]
struct Managed {
    data: *mut c_void,
    place: Place,
    rank: i32,
    dtype: DataType,
    sizes: *const i64,
    strides: *const i64,
    byte_offset: u64,
    context: *mut c_void,
    deleter: Option<unsafe extern "C" fn(*mut Managed)>,
}

/// Another library's tensor. Its capsule is left unused, and so frees the tensor itself.
pub struct Foreign<'a> {
    pub element: ElementType,
    desc: TensorDesc,
    device: Device,
    pointer: *const u8,
    capsule: PhantomData<&'a ()>,
}

impl<'a> Foreign<'a> {
    /// The tensor must be on the host or on `device`.
    pub fn new(name: &str, capsule: &'a Bound<'_, PyAny>, device: &Device) -> Result<Self> {
        use ElementType::*;
        // SAFETY: a capsule of this name holds a managed tensor, which lives as long as the capsule does.
        let tensor = unsafe { ffi::PyCapsule_GetPointer(capsule.as_ptr(), UNUSED.as_ptr()).cast::<Managed>().as_ref() };
        let tensor = tensor.ok_or_else(|| PyErr::fetch(capsule.py()))?;
        let refusal = |fault: String| invalid(format!("the input {name:?} {fault}"));
        let device = match tensor.place {
            Place::HOST | Place { kind: Place::PINNED_HOST, .. } => Device::open("cpu")?,
            place if place == Place::of(device) => device.clone(),
            place => return Err(refusal(format!("is on {place}, but the session is on {}", device.name()))),
        };
        let element =
            [F32, F16, BF16, F64, I64, U64, I32, U8, Bool].into_iter().find(|&one| DataType::of(one) == tensor.dtype);
        let element =
            element.ok_or_else(|| refusal("has a type that no device tensor holds; pass a NumPy array".into()))?;
        let list = |start: *const i64| {
            // SAFETY: the sizes, and the strides unless they are null, have an entry for each axis.
            let entries = (0..tensor.rank as usize).map(|axis| usize::try_from(unsafe { start.add(axis).read() }));
            entries.collect::<std::result::Result<Vec<_>, _>>().map_err(|_| refusal("has a negative stride".into()))
        };
        let desc = match tensor.strides.is_null() {
            true => TensorDesc::new(element.stored(), &list(tensor.sizes)?),
            false => TensorDesc::strided(element.stored(), &list(tensor.sizes)?, &list(tensor.strides)?),
        }?;
        let pointer = tensor.data.cast::<u8>().wrapping_add(tensor.byte_offset as usize);
        Ok(Self { element, desc, device, pointer, capsule: PhantomData })
    }

    pub fn view(&self) -> Result<View<'_>> {
        // SAFETY: the capsule keeps the memory, and a session has read its inputs by the time that it returns.
        Ok(unsafe { View::from_raw(&self.device, &self.desc, self.pointer) }?)
    }
}

/// A managed tensor, followed by what it points to.
#[repr(C)]
struct Exported {
    managed: Managed,
    _lists: [Vec<i64>; 2],
    _owner: Arc<dyn Send + Sync>,
}

/// # Safety
/// `managed` is the start of a boxed [`Exported`], which is not used again.
unsafe extern "C" fn delete(managed: *mut Managed) {
    // SAFETY: as this function requires.
    drop(unsafe { Box::from_raw(managed.cast::<Exported>()) });
}

/// # Safety
/// `capsule` came from [`capsule`], and is being destroyed.
unsafe extern "C" fn delete_if_unused(capsule: *mut ffi::PyObject) {
    // SAFETY: whoever takes the tensor over renames the capsule, so under this name it is still the capsule's.
    unsafe {
        if ffi::PyCapsule_IsValid(capsule, UNUSED.as_ptr()) == 1 {
            delete(ffi::PyCapsule_GetPointer(capsule, UNUSED.as_ptr()).cast());
        }
    }
}

/// A capsule of the row-major tensor that `owner` keeps at `data`.
pub fn capsule<'py>(
    py: Python<'py>,
    (data, place): (*mut c_void, Place),
    element: ElementType,
    sizes: &[usize],
    owner: Arc<dyn Send + Sync>,
) -> PyResult<Bound<'py, PyAny>> {
    let sizes = Vec::from_iter(sizes.iter().map(|&size| size as i64));
    let strides = Vec::from_iter((1..=sizes.len()).map(|inner| sizes[inner..].iter().product()));
    let managed = Managed {
        data,
        place,
        rank: sizes.len() as i32,
        dtype: DataType::of(element),
        sizes: sizes.as_ptr(),
        strides: strides.as_ptr(),
        byte_offset: 0,
        context: std::ptr::null_mut(),
        deleter: Some(delete),
    };
    let exported = Box::into_raw(Box::new(Exported { managed, _lists: [sizes, strides], _owner: owner }));
    // SAFETY: the name is static, the destructor suits the pointer, and the result is a new reference or null.
    unsafe {
        Bound::from_owned_ptr_or_err(py, ffi::PyCapsule_New(exported.cast(), UNUSED.as_ptr(), Some(delete_if_unused)))
    }
}
