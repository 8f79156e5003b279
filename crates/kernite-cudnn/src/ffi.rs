//! The C caller's pointers. Only that caller can make one, so each type states what cuDNN's contract says of it.

use std::ffi::{c_int, c_void};

use kernite::{DType, bf16, f16};

use crate::status::{Result, failure, require};

/// A handle or a descriptor to read: null, or a live one of this library's that nothing changes during the call.
#[repr(transparent)]
pub struct In<T>(*const T);

impl<T> In<T> {
    pub fn optional(&self) -> Option<&T> {
        // SAFETY: one that is not null is live and unchanged until the call returns, which `self` cannot outlast.
        unsafe { self.0.as_ref() }
    }

    pub fn get(&self, name: &str) -> Result<&T> {
        self.optional().ok_or_else(|| failure!(BAD_PARAM, "{name} is null"))
    }
}

/// A handle or a descriptor to change or destroy: null, or a live one that nothing else uses during the call.
#[repr(transparent)]
pub struct Owned<T>(*mut T);

impl<T> Owned<T> {
    pub fn create(place: Out<Self>, make: impl FnOnce() -> Result<T>) -> Result {
        store!(place = Self(Box::into_raw(Box::new(make()?))))
    }

    pub fn change(self, edit: impl FnOnce(&mut T)) -> Result {
        // SAFETY: one that is not null came from `create`, and this call alone uses it.
        unsafe { self.0.as_mut() }.map(edit).ok_or_else(|| failure!(BAD_PARAM, "the descriptor is null"))
    }

    pub fn set(self, value: T) -> Result {
        self.change(|old| *old = value)
    }

    pub fn set_if_wanted(self, value: T) {
        if !self.0.is_null() {
            drop(self.set(value));
        }
    }

    pub fn destroy(self) -> Result {
        // SAFETY: it came from `create`, and the caller gives it up.
        drop((!self.0.is_null()).then(|| unsafe { Box::from_raw(self.0) }));
        Ok(())
    }
}

/// Null, or a place for a result or for as many as the call's arguments say. Two may be the same place.
#[repr(transparent)]
pub struct Out<T>(*mut T);

impl<T> Out<T> {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    pub fn check(&self, name: &str) -> Result {
        require!(!self.0.is_null(), "{name} is null");
        Ok(())
    }

    pub fn write_if_wanted(&self, value: T) {
        self.write((!self.0.is_null()).then_some(value));
    }

    /// Writes `values` to a place that passed [`check`](Self::check) and that the caller said has room for them.
    pub fn write(&self, values: impl IntoIterator<Item = T>) {
        for (index, value) in values.into_iter().enumerate() {
            // SAFETY: the place is not null and has room for each value. No reference is made, so another may overlap
            // it.
            unsafe { self.0.add(index).write_unaligned(value) }
        }
    }
}

/// Stores each `place = value` and each `[array] = values`, or nothing if one of them is null.
macro_rules! store {
    ($($place:ident = $value:expr),* $(; $([$array:ident] = $values:expr),+)?) => {{
        $($place.check(stringify!($place))?;)*
        $($($array.check(stringify!($array))?;)+)?
        $($place.write([$value]);)*
        $($($array.write($values);)+)?
        Ok(())
    }};
}

/// Exports the pair of functions that make and free a descriptor.
macro_rules! lifecycle {
    ($type:ty: $create:ident, $destroy:ident) => {
        #[unsafe(no_mangle)]
        extern "C" fn $create(place: $crate::ffi::Out<$crate::ffi::Owned<$type>>) -> $crate::status::Status {
            $crate::status::guard(|| $crate::ffi::Owned::create(place, || Ok(<$type>::default())))
        }

        #[unsafe(no_mangle)]
        extern "C" fn $destroy(descriptor: $crate::ffi::Owned<$type>) -> $crate::status::Status {
            $crate::status::guard(|| descriptor.destroy())
        }
    };
}

pub(crate) use {lifecycle, store};

/// Null, or an array of `int` with the length that another argument gives.
#[repr(transparent)]
pub struct Ints(*const c_int);

impl Ints {
    /// For an array that is in the device's memory.
    pub fn data(&self) -> Data {
        Data(self.0.cast_mut().cast())
    }

    /// `len` is the length that the caller gave.
    pub fn get(&self, name: &str, len: usize) -> Result<&[c_int]> {
        require!(!self.0.is_null(), "{name} is null");
        // SAFETY: it is not null, so it has `len` elements, which the call only reads.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len) })
    }
}

/// Null, or one number in host memory, whose type follows from the call's descriptors.
#[repr(transparent)]
pub struct Scalar(*const c_void);

impl Scalar {
    pub fn is_null(&self) -> bool {
        self.0.is_null()
    }

    /// An alpha or a beta: a double beside double tensors, and a float beside all others.
    pub fn factor(&self, name: &str, tensors: DType) -> Result<f64> {
        self.value(name, if tensors == DType::F64 { DType::F64 } else { DType::F32 })
    }

    pub fn value(&self, name: &str, dtype: DType) -> Result<f64> {
        require!(!self.0.is_null(), "{name} is null");
        // SAFETY: it is not null, so it holds a number of `dtype`, which is read at any alignment.
        Ok(unsafe {
            match dtype {
                DType::F64 => self.0.cast::<f64>().read_unaligned(),
                DType::F16 => self.0.cast::<f16>().read_unaligned().into(),
                DType::BF16 => self.0.cast::<bf16>().read_unaligned().into(),
                DType::U8 => self.0.cast::<u8>().read().into(),
                DType::I32 => self.0.cast::<i32>().read_unaligned().into(),
                DType::I64 => self.0.cast::<i64>().read_unaligned() as f64,
                _ => self.0.cast::<f32>().read_unaligned().into(),
            }
        })
    }
}

/// The elements of a tensor, or a workspace: device memory with CUDA, and otherwise host memory.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
#[repr(transparent)]
pub struct Data(*mut u8);

impl Data {
    pub fn is_null(self) -> bool {
        self.0.is_null()
    }

    pub fn pointer(self) -> *mut u8 {
        self.0
    }

    pub fn plus(self, bytes: usize) -> Self {
        Self(self.0.wrapping_add(bytes))
    }

    /// The bits of a real, or the value of an integer.
    ///
    /// # Safety
    /// This points to one element of `dtype` in host memory, at any alignment.
    pub unsafe fn bits(self, dtype: DType) -> i64 {
        // SAFETY: each arm reads the size of `dtype`.
        unsafe {
            match dtype.size() {
                1 => self.0.read().into(),
                2 => self.0.cast::<u16>().read_unaligned().into(),
                4 => self.0.cast::<i32>().read_unaligned().into(),
                _ => self.0.cast::<i64>().read_unaligned(),
            }
        }
    }

    pub fn aligned_up(self, alignment: usize) -> Self {
        Self(self.0.map_addr(|address| address.next_multiple_of(alignment)))
    }
}

/// Checks that `value` is one of the first `count` values of a C enum.
pub fn variant(name: &str, value: c_int, count: c_int) -> Result<c_int> {
    require!((0..count).contains(&value), "{name} is {value}; expected 0 to {}", count - 1);
    Ok(value)
}

pub fn flag(name: &str, value: c_int) -> Result<bool> {
    Ok(variant(name, value, 2)? == 1)
}

pub fn at_least(name: &str, value: c_int, least: usize) -> Result<usize> {
    let checked = usize::try_from(value).ok().filter(|&value| value >= least);
    checked.ok_or_else(|| failure!(BAD_PARAM, "{name} is {value}; expected at least {least}"))
}

/// Sizes or strides as C takes them.
pub fn ints(name: &str, values: &[usize]) -> Result<Vec<c_int>> {
    let narrowed: Option<_> = values.iter().map(|&value| c_int::try_from(value).ok()).collect();
    narrowed.ok_or_else(|| failure!(NOT_SUPPORTED, "{name} is {values:?}, which an int cannot hold"))
}

/// One setting for each of up to three spatial axes.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct PerAxis {
    values: [usize; 3],
    len: usize,
}

impl PerAxis {
    pub fn count(name: &str, count: c_int) -> Result<usize> {
        require!(NOT_SUPPORTED: count <= 3, "{name} is {count}; the limit is 3 spatial axes");
        at_least(name, count, 1)
    }

    pub fn new(name: &str, given: &[c_int], least: usize) -> Result<Self> {
        let mut values = [0; 3];
        for (value, &given) in values.iter_mut().zip(given) {
            *value = at_least(name, given, least)?;
        }
        Ok(Self { values, len: given.len() })
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn int(&self, axis: usize) -> c_int {
        self.values[axis] as c_int
    }

    pub fn first(&self, most: usize) -> impl Iterator<Item = c_int> {
        (0..self.len.min(most)).map(|axis| self.int(axis))
    }
}

impl AsRef<[usize]> for PerAxis {
    fn as_ref(&self) -> &[usize] {
        &self.values[..self.len]
    }
}

/// An f64 that can be part of a key.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Real(u64);

impl Real {
    pub const fn new(value: f64) -> Self {
        Self(value.to_bits())
    }

    pub fn get(self) -> f64 {
        f64::from_bits(self.0)
    }
}
