//! What a `cudnnBackendDescriptor_t` points to, and the copying of attributes to and from the caller's arrays.

use std::ffi::{c_int, c_void};
use std::sync::Arc;

use super::attribute::Attribute::{self, *};
use super::attribute::{Holds, types};
use super::descriptor::{Descriptor, Value};
use super::finalise::finalise;
use super::flow::Tensor;
use super::kind::Kind;
use super::pack::VariantPack;
use super::stored;
use crate::ffi::{Data, In};
use crate::handle::Handle;
use crate::status::{Result, failure, require};

/// In C every pointer converts to a backend descriptor, so a classic descriptor is told by lacking this.
const MARK: u64 = u64::from_le_bytes(*b"kernite\x01");

#[repr(C)]
pub struct Object {
    mark: u64,
    state: State,
}

#[expect(clippy::large_enum_variant, reason = "a variant pack is made for every execution, in one allocation")]
enum State {
    Pack(VariantPack),
    Open(Descriptor),
    Finalised(Arc<Descriptor>),
}

/// Null, or a live descriptor of this library's. Nothing else uses one that a call changes.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Backend(*mut Object);

/// Null, or as many elements as the call's arguments say, of the type that they name.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct Elements(*mut c_void);

impl Elements {
    /// # Safety
    /// There are `count` elements of `T`, which any bits are valid for.
    unsafe fn read<T>(self, count: usize) -> impl Iterator<Item = T> {
        // SAFETY: the index is within the array, which may have any alignment.
        (0..count).map(move |index| unsafe { self.0.cast::<T>().add(index).read_unaligned() })
    }

    /// # Safety
    /// There is room for all of `values`.
    unsafe fn write<T>(self, values: impl Iterator<Item = T>) {
        // SAFETY: the index is within the array, which may have any alignment.
        values.enumerate().for_each(|(index, value)| unsafe { self.0.cast::<T>().add(index).write_unaligned(value) })
    }
}

impl Backend {
    pub fn create(kind: Kind) -> Self {
        let state = match kind {
            Kind::VariantPack => State::Pack(VariantPack::default()),
            _ => State::Open(Descriptor::new(kind)),
        };
        Self(Box::into_raw(Box::new(Object { mark: MARK, state })))
    }

    pub fn destroy(self) -> Result {
        if !self.0.is_null() {
            self.check("the descriptor")?;
            // SAFETY: it came from `create`, and the caller gives it up.
            drop(unsafe { Box::from_raw(self.0) });
        }
        Ok(())
    }

    #[inline]
    fn check(self, name: &str) -> Result {
        require!(!self.0.is_null(), "{name} is null");
        // SAFETY: every descriptor and handle of this library is a live allocation of eight bytes or more.
        require!(unsafe { self.0.cast::<u64>().read_unaligned() } == MARK, "{name} is not a backend descriptor");
        Ok(())
    }

    #[inline]
    fn state(&self, name: &str) -> Result<&State> {
        self.check(name)?;
        // SAFETY: it is a live `Object`. A call ends every such borrow before it changes a descriptor.
        Ok(unsafe { &(*self.0).state })
    }

    #[inline]
    fn change<T>(self, edit: impl FnOnce(&mut State) -> Result<T>) -> Result<T> {
        self.check("the descriptor")?;
        // SAFETY: it is a live `Object` that only this call uses, and no `edit` looks at another descriptor.
        edit(unsafe { &mut (*self.0).state })
    }

    #[inline]
    fn kind(self) -> Result<Kind> {
        Ok(match self.state("the descriptor")? {
            State::Pack(_) => Kind::VariantPack,
            State::Open(descriptor) => descriptor.kind,
            State::Finalised(descriptor) => descriptor.kind,
        })
    }

    #[inline]
    pub fn finalised(&self, name: &str) -> Result<&Arc<Descriptor>> {
        match self.state(name)? {
            State::Finalised(descriptor) => Ok(descriptor),
            State::Open(_) => Err(failure!(BAD_PARAM, "{name} has not been finalised")),
            State::Pack(_) => Err(failure!(BAD_PARAM, "{name} is a variant pack")),
        }
    }

    #[inline]
    pub fn pack(&self) -> Result<&VariantPack> {
        match self.state("the variant pack")? {
            State::Pack(pack) if pack.is_finalised => Ok(pack),
            State::Pack(_) => Err(failure!(BAD_PARAM, "the variant pack has not been finalised")),
            _ => Err(failure!(BAD_PARAM, "the variant pack is a {:?} descriptor", self.kind()?)),
        }
    }

    pub fn initialise(self) -> Result {
        let kind = self.kind()?;
        self.change(|state| {
            match state {
                State::Pack(pack) => *pack = VariantPack::default(),
                _ => *state = State::Open(Descriptor::new(kind)),
            }
            Ok(())
        })
    }

    /// One that fails stays open, with its attributes.
    pub fn finalise(self) -> Result {
        self.change(|state| {
            match state {
                State::Pack(pack) => pack.finalise()?,
                State::Open(descriptor) => *state = State::Finalised(finalise(descriptor.clone())?),
                State::Finalised(_) => {}
            }
            Ok(())
        })
    }

    pub fn set(self, code: c_int, element_type: c_int, count: i64, elements: Elements) -> Result {
        let kind = self.kind()?;
        if matches!(kind, Kind::Foreign(_)) {
            return Ok(());
        }
        let attribute = Attribute::of(kind, code)?;
        attribute.check_type(element_type)?;
        let count = attribute.counted(count)?;
        require!(count == 0 || !elements.0.is_null(), "the elements of {attribute} are null");
        if kind == Kind::VariantPack {
            // SAFETY: the count and the type are the caller's, and the type is the attribute's.
            return self.change(|state| unsafe { set_in_pack(state, attribute, count, elements) });
        }
        // SAFETY: the same.
        let value = unsafe { self.read(attribute, element_type, count, elements)? };
        self.change(|state| match state {
            State::Open(descriptor) => value.map_or(Ok(()), |value| descriptor.set(attribute, value)),
            _ => Err(failure!(BAD_PARAM, "{attribute} cannot be set, since the descriptor is finalised")),
        })
    }

    /// A copy of the caller's elements. A null handle is none.
    ///
    /// # Safety
    /// `elements` has `count` of `element_type`, and both suit `attribute`.
    unsafe fn read(
        self,
        attribute: Attribute,
        element_type: c_int,
        count: usize,
        elements: Elements,
    ) -> Result<Option<Value>> {
        let real = |value: f64| value.to_bits() as i64;
        // SAFETY: each arm reads the C type that `element_type` names.
        let numbers = unsafe {
            match element_type {
                types::CHAR => return Ok(Some(Value::Text(elements.read(count).collect()))),
                types::HANDLE => {
                    let handle = elements.0.cast::<In<Handle>>().read_unaligned();
                    return Ok(handle.optional().map(|handle| Value::Device(handle.device.clone())));
                }
                types::DESCRIPTOR => {
                    let name = format!("an element of {attribute}");
                    let links = elements.read::<Self>(count).map(|link| link.finalised(&name).cloned());
                    return Ok(Some(Value::Links(links.collect::<Result<_>>()?)));
                }
                types::VOID_PTR => {
                    let (data, State::Open(tensor)) = (elements.0.cast::<Data>().read_unaligned(), self.state("")?)
                    else {
                        return Ok(None);
                    };
                    require!(tensor.value(TENSOR_DATA_TYPE).is_some(), "{attribute} is set before the data type");
                    require!(!data.is_null(), "{attribute} is null");
                    vec![data.bits(Tensor(tensor).dtype()?)]
                }
                types::INT64 => elements.read(count).collect(),
                types::BOOLEAN => elements.read::<u8>(count).map(|flag| (flag != 0).into()).collect(),
                types::FLOAT => elements.read::<f32>(count).map(|value| real(value.into())).collect(),
                types::DOUBLE => elements.read(count).map(real).collect(),
                _ => elements.read::<c_int>(count).map(i64::from).collect(),
            }
        };
        Ok(Some(Value::Numbers(numbers)))
    }

    /// Writes at most `requested` elements and gives their number. With no array, gives how many there are.
    pub fn get(self, code: c_int, element_type: c_int, requested: i64, elements: Elements) -> Result<usize> {
        let attribute = Attribute::of(self.kind()?, code)?;
        attribute.check_type(element_type)?;
        let value = self.value(attribute)?;
        if elements.0.is_null() || requested == 0 {
            return Ok(value.len());
        }
        require!(requested > 0, "{requested} elements are requested");
        let count = value.len().min(requested as usize);
        let real = |&bits: &i64| f64::from_bits(bits as u64);
        // SAFETY: the caller has room for `requested` elements of the C type that `element_type` names.
        unsafe {
            match (&value, element_type) {
                (Value::Links(links), types::DESCRIPTOR) => fill(attribute, elements.read(count).collect(), links)?,
                (Value::Text(text), _) => elements.write(text[..count].iter().copied()),
                (Value::Numbers(numbers), _) if count == 0 || element_type != types::DESCRIPTOR => {
                    let numbers = numbers[..count].iter();
                    match element_type {
                        types::INT64 => elements.write(numbers.copied()),
                        types::VOID_PTR => elements.write(numbers.map(|&address| address as usize)),
                        types::BOOLEAN => elements.write(numbers.map(|&flag| flag as u8)),
                        types::FLOAT => elements.write(numbers.map(|bits| real(bits) as f32)),
                        types::DOUBLE => elements.write(numbers.map(real)),
                        _ => elements.write(numbers.map(|&number| number as c_int)),
                    }
                }
                _ => return Err(failure!(NOT_SUPPORTED, "{attribute} cannot be read back as type {element_type}")),
            }
        }
        Ok(count)
    }

    fn value(self, attribute: Attribute) -> Result<Value> {
        if let State::Pack(_) = self.state("the descriptor")? {
            let (pack, address) = (self.pack()?, |data: &Data| data.pointer().expose_provenance() as i64);
            return Ok(Value::Numbers(match attribute {
                VARIANT_PACK_UNIQUE_IDS => pack.ids.to_vec(),
                VARIANT_PACK_DATA_POINTERS => pack.pointers.iter().map(address).collect(),
                _ => vec![address(&pack.workspace)],
            }));
        }
        let descriptor = self.finalised("the descriptor")?;
        Ok(match (attribute, descriptor.value(attribute)) {
            (EXECUTION_PLAN_JSON_REPRESENTATION, _) => Value::Text(stored::text(descriptor)?),
            (TENSOR_CONSTANT_VALUE, _) => return Err(failure!(NOT_SUPPORTED, "{attribute} cannot be read back")),
            (_, Some(value)) => value.clone(),
            (_, None) if attribute.holds() == Holds::Boolean => 0.into(),
            (_, None) => Value::Numbers(Vec::new()),
        })
    }
}

/// # Safety
/// `elements` has `count` of the type that `attribute` holds, and `count` suits it.
#[inline]
unsafe fn set_in_pack(state: &mut State, attribute: Attribute, count: usize, elements: Elements) -> Result {
    let State::Pack(pack) = state else { return Ok(()) };
    pack.is_finalised = false;
    // SAFETY: ids are int64, and the others are pointers.
    unsafe {
        match attribute {
            VARIANT_PACK_UNIQUE_IDS => {
                pack.ids.clear();
                pack.ids.extend(elements.read(count));
            }
            VARIANT_PACK_DATA_POINTERS => {
                pack.pointers.clear();
                pack.pointers.extend(elements.read(count));
            }
            _ => pack.workspace = elements.0.cast::<Data>().read_unaligned(),
        }
    }
    Ok(())
}

/// Makes each of the caller's descriptors the matching one of `links`, or changes none.
fn fill(attribute: Attribute, targets: Vec<Backend>, links: &[Arc<Descriptor>]) -> Result {
    for (target, link) in targets.iter().zip(links) {
        target.check("a descriptor to fill")?;
        let (given, kind) = (target.kind()?, link.kind);
        require!(given == kind, "{attribute} is read into a {given:?} descriptor; expected {kind:?}");
    }
    targets.into_iter().zip(links).try_for_each(|(target, link)| {
        target.change(|state| {
            *state = State::Finalised(link.clone());
            Ok(())
        })
    })
}
