//! Arrays in the host's memory: a model's inputs, outputs and weights.

use std::borrow::Cow;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};

use bytes::Bytes;

use crate::element::sealed::Number;
use crate::element::{ElementType, Scalar, with_scalar};
use crate::error::{Result, ensure, error};
use crate::lease::Lease;

/// The most elements in any one tensor of a model.
pub(crate) const MAX_ELEMENTS: u64 = 1 << 32;
/// The most axes of any one tensor.
pub(crate) const MAX_AXES: usize = 32;

/// An immutable row-major array on the host. Clones share its memory.
///
/// ```
/// use kernite_onnx::Array;
///
/// let array = Array::from_vec(&[2, 2], vec![1.0f32, 2.0, 3.0, 4.0])?;
/// assert_eq!(array.elements::<f32>()?[2], 3.0);
/// # Ok::<(), kernite_onnx::Error>(())
/// ```
#[derive(Clone)]
pub struct Array {
    element: ElementType,
    sizes: Arc<[usize]>,
    /// At any alignment, since weights lie wherever their file has them.
    bytes: Bytes,
    /// What holds just those bytes, if a session lent them.
    lease: Weak<Lease>,
}

struct Shared(Arc<Lease>);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        (*self.0).as_ref()
    }
}

enum Unshared {
    Own(Vec<u8>),
    Lent(Lease),
}

impl AsMut<[u8]> for Unshared {
    fn as_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Own(bytes) => bytes,
            Self::Lent(lease) => lease.as_mut(),
        }
    }
}

struct Owned<T>(Vec<T>);

impl<T: Scalar> AsRef<[u8]> for Owned<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(&self.0)
    }
}

/// The number of elements, if it is within the limit.
pub(crate) fn element_count(sizes: &[usize]) -> Result<usize> {
    ensure!(sizes.len() <= MAX_AXES, "a tensor of {} axes is past the limit of {MAX_AXES}", sizes.len());
    let most = sizes.iter().try_fold(1usize, |product, &size| product.checked_mul(size.max(1)));
    ensure!(
        most.is_some_and(|most| most as u64 <= MAX_ELEMENTS),
        "a tensor of sizes {sizes:?} is past the limit of {MAX_ELEMENTS} elements"
    );
    Ok(sizes.iter().product())
}

/// An empty vector with room for an array of `sizes`, or an error where the host has none.
pub(crate) fn room_for<T>(sizes: &[usize]) -> Result<Vec<T>> {
    let mut values = Vec::new();
    values
        .try_reserve_exact(element_count(sizes)?)
        .map_err(|_| error!(OutOfMemory: "the host has no room for a tensor of sizes {sizes:?}"))?;
    Ok(values)
}

impl Array {
    /// Takes `values`, with no copy.
    pub fn from_vec<T: Scalar>(sizes: &[usize], values: Vec<T>) -> Result<Self> {
        Self::from_bytes(T::ELEMENT, sizes, Owned(values))
    }

    /// Keeps `bytes`, which are in the host's byte order, with no copy.
    pub fn from_bytes(element: ElementType, sizes: &[usize], bytes: impl AsRef<[u8]> + Send + 'static) -> Result<Self> {
        Self::new(element, sizes, Bytes::from_owner(bytes))
    }

    pub(crate) fn new(element: ElementType, sizes: &[usize], bytes: Bytes) -> Result<Self> {
        let needed = element_count(sizes)?.saturating_mul(element.size());
        ensure!(needed == bytes.len(), "{element}{sizes:?} takes {needed} bytes, but its data has {}", bytes.len());
        Ok(Self { element, sizes: sizes.into(), bytes, lease: Weak::new() })
    }

    pub(crate) fn lent(element: ElementType, sizes: &[usize], lease: Lease) -> Result<Self> {
        let lease = Arc::new(lease);
        Ok(Self { lease: Arc::downgrade(&lease), ..Self::from_bytes(element, sizes, Shared(lease))? })
    }

    /// The type of its elements.
    pub fn element_type(&self) -> ElementType {
        self.element
    }

    /// The size of each axis.
    pub fn sizes(&self) -> &[usize] {
        &self.sizes
    }

    /// Its memory.
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// Its memory, to keep or change. That of a session's output is copied only if something else shares it.
    pub fn into_bytes(self) -> impl AsMut<[u8]> + Send + Sync {
        let Some(lease) = self.lease.upgrade() else { return Unshared::Own(self.bytes.into()) };
        drop(self.bytes);
        Arc::try_unwrap(lease).map_or_else(|shared| Unshared::Own((*shared).as_ref().to_vec()), Unshared::Lent)
    }

    /// The elements, which must be of this type. They are copied only if they are not aligned.
    pub fn elements<T: Scalar>(&self) -> Result<Cow<'_, [T]>> {
        let held = if self.element == ElementType::Bool { ElementType::U8 } else { self.element };
        ensure!(held == T::ELEMENT, "the array is {self}; expected {}", T::ELEMENT);
        Ok(self.raw())
    }

    /// The same bytes as elements of any type of their size.
    pub(crate) fn raw<T: Scalar>(&self) -> Cow<'_, [T]> {
        let copy = |_| Cow::Owned(self.bytes.chunks_exact(size_of::<T>()).map(bytemuck::pod_read_unaligned).collect());
        bytemuck::try_cast_slice(&self.bytes).map_or_else(copy, Cow::Borrowed)
    }

    /// A list of integers, with one axis.
    pub(crate) fn list(values: impl IntoIterator<Item = i64>) -> Self {
        let values = Vec::from_iter(values);
        Self {
            element: ElementType::I64,
            sizes: [values.len()].into(),
            bytes: Bytes::from_owner(Owned(values)),
            lease: Weak::new(),
        }
    }

    /// One value, with no axes.
    pub(crate) fn scalar<T: Scalar>(value: T) -> Self {
        Self { element: T::ELEMENT, sizes: [].into(), bytes: Bytes::from_owner(Owned(vec![value])), lease: Weak::new() }
    }

    /// Each of `values` as `as` would convert it.
    pub(crate) fn from_reals(element: ElementType, sizes: &[usize], values: impl Iterator<Item = f64>) -> Result<Self> {
        with_scalar!(element, T => Self::collect(element, sizes, values.map(T::from_real)))
    }

    /// Each of `values` as `as` would convert it.
    pub(crate) fn from_ints(element: ElementType, sizes: &[usize], values: impl Iterator<Item = i64>) -> Result<Self> {
        with_scalar!(element, T => Self::collect(element, sizes, values.map(T::from_integer)))
    }

    /// An array of `element`, whose size is that of `T`.
    pub(crate) fn collect<T: Scalar>(
        element: ElementType,
        sizes: &[usize],
        values: impl Iterator<Item = T>,
    ) -> Result<Self> {
        let mut all = room_for(sizes)?;
        all.extend(values);
        Self::from_bytes(element, sizes, Owned(all))
    }

    pub(crate) fn len(&self) -> usize {
        self.bytes.len() / self.element.size()
    }

    pub(crate) fn bytes(&self) -> &Bytes {
        &self.bytes
    }

    pub(crate) fn reshaped(&self, sizes: &[usize]) -> Result<Self> {
        Self::new(self.element, sizes, self.bytes.clone())
    }

    /// The elements from `start` on, which are there, as an array of `sizes`.
    pub(crate) fn part(&self, start: usize, sizes: &[usize]) -> Result<Self> {
        let bytes =
            self.bytes.slice(start * self.element.size()..).slice(..element_count(sizes)? * self.element.size());
        Self::new(self.element, sizes, bytes)
    }

    /// Every element as an integer.
    pub(crate) fn ints(&self) -> Result<Vec<i64>> {
        ensure!(!self.element.is_float(), "a tensor is {self}; expected integers");
        Ok(with_scalar!(self.element, T => self.raw::<T>().iter().map(|value| value.integer()).collect()))
    }

    /// Every element as a real.
    pub(crate) fn reals(&self) -> Vec<f64> {
        with_scalar!(self.element, T => self.raw::<T>().iter().map(|value| value.real()).collect())
    }

    /// The same values in another type, as `as` converts them. Types that differ only in name share the memory.
    pub(crate) fn converted(&self, element: ElementType) -> Result<Self> {
        let are_integers = !self.element.is_float() && !element.is_float();
        if element == self.element || (are_integers && element.size() == self.element.size()) {
            Ok(Self { element, ..self.clone() })
        } else if are_integers {
            Self::from_ints(element, &self.sizes, self.ints()?.into_iter())
        } else {
            Self::from_reals(element, &self.sizes, self.reals().into_iter())
        }
    }
}

impl PartialEq for Array {
    fn eq(&self, other: &Self) -> bool {
        (self.element, &self.sizes, &self.bytes) == (other.element, &other.sizes, &other.bytes)
    }
}

impl Eq for Array {}

impl Hash for Array {
    fn hash<H: Hasher>(&self, state: &mut H) {
        (self.element, &self.sizes, &self.bytes).hash(state);
    }
}

impl fmt::Display for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.element, self.sizes)
    }
}

impl fmt::Debug for Array {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Array({self})")
    }
}

/// What an edge of a graph carries.
#[derive(Clone, Debug)]
pub(crate) enum Value {
    Array(Array),
    Sequence(Arc<Vec<Array>>),
    /// An optional with no element. One that has an element is that element.
    Nothing,
}

impl Value {
    pub fn array(&self) -> Result<&Array> {
        match self {
            Self::Array(array) => Ok(array),
            Self::Sequence(_) => Err(error!("a value is a sequence; expected a tensor")),
            Self::Nothing => Err(error!("a value is an empty optional; expected a tensor")),
        }
    }
}

impl From<Array> for Value {
    fn from(array: Array) -> Self {
        Self::Array(array)
    }
}
