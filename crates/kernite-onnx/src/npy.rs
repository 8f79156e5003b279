//! Arrays as NumPy's `.npy` files.

use kernite::npy::Header;

use crate::array::Array;
use crate::element::ElementType;
use crate::error::{Result, error};

const CODES: [(&str, ElementType); 12] = [
    ("f2", ElementType::F16),
    ("f4", ElementType::F32),
    ("f8", ElementType::F64),
    ("i1", ElementType::I8),
    ("i2", ElementType::I16),
    ("i4", ElementType::I32),
    ("i8", ElementType::I64),
    ("u1", ElementType::U8),
    ("u2", ElementType::U16),
    ("u4", ElementType::U32),
    ("u8", ElementType::U64),
    ("b1", ElementType::Bool),
];

impl Array {
    /// Reads the bytes of a `.npy` file, in C or Fortran order and in either byte order.
    pub fn from_npy(file: &[u8]) -> Result<Self> {
        let (header, payload) = Header::read(file)?;
        let (known, is_swapped) = (CODES.iter().find(|(known, _)| header.code() == Some(known)), header.is_swapped());
        let Header { descr, sizes, is_fortran } = header;
        let &(_, element) = known.ok_or_else(|| error!(Unsupported: "the .npy type is {descr:?}; expected numbers"))?;
        let given = Self::from_bytes(element, &sizes, payload.to_vec())?;
        if !is_fortran && !is_swapped {
            return Ok(given);
        }
        let (mut bytes, width) = (payload.to_vec(), element.size());
        if is_fortran {
            for (index, value) in payload.chunks(width).enumerate() {
                let (place, _) =
                    sizes.iter().fold((0, index), |(place, rest), size| (place * size + rest % size, rest / size));
                bytes[place * width..][..width].copy_from_slice(value);
            }
        }
        if is_swapped {
            bytes.chunks_mut(width).for_each(<[u8]>::reverse);
        }
        Self::from_bytes(element, &sizes, bytes)
    }

    /// The bytes of a `.npy` file. NumPy has no bf16, so that is widened to f32.
    pub fn to_npy(&self) -> Result<Vec<u8>> {
        match CODES.iter().find(|(_, element)| *element == self.element_type()) {
            Some((code, _)) => Ok([&Header::new(code, self.sizes()).to_bytes(), self.as_bytes()].concat()),
            None => self.converted(ElementType::F32)?.to_npy(),
        }
    }
}
