//! NumPy's `.npy` format.

use std::io::Write;

use crate::error::{Result, ensure, error};
use crate::{DType, Device, Element, Tensor, TensorDesc, View, f16};

const MAGIC: &[u8] = b"\x93NUMPY";
/// The elements that are written at a time.
const PIECE: usize = 1 << 18;
const QUOTES: [char; 2] = ['\'', '"'];
const NATIVE_ORDER: char = if cfg!(target_endian = "little") { '<' } else { '>' };
const CODES: [(&str, DType); 6] = [
    ("f2", DType::F16),
    ("f4", DType::F32),
    ("f8", DType::F64),
    ("u1", DType::U8),
    ("i4", DType::I32),
    ("i8", DType::I64),
];

/// What comes before a file's payload, for types that a [`Tensor`] cannot hold.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Header {
    /// The byte order and the type, as NumPy writes them: `<f4`, `|b1`.
    pub descr: String,
    /// The size of each axis.
    pub sizes: Vec<usize>,
    /// Whether the first axis is innermost.
    pub is_fortran: bool,
}

impl Header {
    /// For a row-major payload in the host's byte order.
    pub fn new(code: &str, sizes: &[usize]) -> Self {
        Self { descr: format!("{NATIVE_ORDER}{code}"), sizes: sizes.into(), is_fortran: false }
    }

    /// The type without the byte order, such as `f4`.
    pub fn code(&self) -> Option<&str> {
        self.descr.strip_prefix(['<', '>', '|', '='])
    }

    /// Whether the byte order is not the host's.
    pub fn is_swapped(&self) -> bool {
        self.descr.starts_with(['<', '>']) && !self.descr.starts_with(NATIVE_ORDER)
    }

    /// The header of a file, and the rest of it.
    pub fn read(file: &[u8]) -> Result<(Self, &[u8])> {
        let (header, payload) = split(file)?;
        let descr = field(header, "descr", &[',', '}'])?.trim_matches(QUOTES).into();
        let shape = field(header, "shape", &[')'])?.trim_start_matches('(');
        let sizes = shape.split(',').map(str::trim).filter(|size| !size.is_empty());
        let sizes: Vec<usize> = (sizes.map(|size| size.trim_end_matches('L').parse()).collect::<Result<_, _>>())
            .map_err(|_| error!(InvalidArgument, "the .npy shape is ({shape}); expected sizes of 0 or more"))?;
        let is_fortran = match field(header, "fortran_order", &[',', '}'])? {
            "False" => false,
            "True" => true,
            _ => return Err(error!(InvalidArgument, "the .npy header's fortran_order is neither True nor False")),
        };
        Ok((Self { descr, sizes, is_fortran }, payload))
    }

    /// As it starts a file.
    pub fn to_bytes(&self) -> Vec<u8> {
        let shape: String = self.sizes.iter().map(|size| format!("{size}, ")).collect();
        let (descr, order) = (&self.descr, if self.is_fortran { "True" } else { "False" });
        let header = format!("{{'descr': '{descr}', 'fortran_order': {order}, 'shape': ({shape})}}");
        // The payload starts on a multiple of 64 bytes, after the magic, the version, this length and a line feed.
        let length = (MAGIC.len() + 4 + header.len() + 1).next_multiple_of(64) - MAGIC.len() - 4;
        let header = format!("{header:<0$}\n", length - 1);
        [MAGIC, &[1, 0], &(length as u16).to_le_bytes(), header.as_bytes()].concat()
    }
}

impl Tensor {
    /// Reads the bytes of a `.npy` file, in C or Fortran order and in either byte order. The layout is the file's.
    ///
    /// The payload must have exactly the length that the header implies, which is checked before any allocation.
    pub fn from_npy(device: &Device, file: &[u8]) -> Result<Self> {
        let (header, payload) = Header::read(file)?;
        let Header { descr, sizes, is_fortran } = &header;
        let &(_, dtype) = CODES.iter().find(|(known, _)| header.code() == Some(known)).ok_or_else(|| {
            error!(Unsupported, "the .npy type is {descr:?}; expected float16, float32, float64, uint8, int32 or int64")
        })?;
        let desc = TensorDesc::new(dtype, sizes)?;
        let desc = if *is_fortran { reversed(&reversed(&desc)?.contiguous())? } else { desc };
        Self::from_payload(device, &desc, payload, header.is_swapped())
    }

    /// A gapless tensor from its bytes in memory order, which `is_swapped` if each element's are to be reversed.
    pub(crate) fn from_payload(device: &Device, desc: &TensorDesc, payload: &[u8], is_swapped: bool) -> Result<Self> {
        let (given, needed) = (payload.len(), desc.span_bytes());
        ensure!(
            given == needed,
            "the payload has {given} bytes, but {}{:?} takes {needed}",
            desc.dtype(),
            desc.sizes()
        );
        let mut payload = std::borrow::Cow::Borrowed(payload);
        if is_swapped {
            payload.to_mut().chunks_mut(desc.dtype().size()).for_each(<[u8]>::reverse);
        }
        let mut tensor = Self::zeros(device, desc)?;
        tensor.view_mut().write_bytes(device.stream(), &payload)?;
        Ok(tensor)
    }
}

impl View<'_> {
    /// The bytes of a `.npy` file: in Fortran order if the view is laid out so, and otherwise in C order.
    pub fn to_npy(&self) -> Result<Vec<u8>> {
        let (mut file, payload) = (Vec::new(), self.desc().len().saturating_mul(self.desc().dtype().size()));
        let bytes = payload.saturating_add(self.npy_header()?.0.len());
        file.try_reserve_exact(bytes).map_err(|_| error!(OutOfMemory, "the host has no room for {bytes} bytes"))?;
        self.write_npy(&mut file).map(|()| file)
    }

    /// Writes what [`to_npy`](Self::to_npy) gives. A view in C or Fortran order goes a piece at a time, with no copy of
    /// the whole.
    pub fn write_npy(&self, file: &mut impl Write) -> Result<()> {
        fn copy<T: Element>(view: View<'_>, file: &mut dyn Write) -> Result<()> {
            put(bytemuck::cast_slice(&view.to_vec::<T>()?), file)
        }
        fn put(bytes: &[u8], file: &mut dyn Write) -> Result<()> {
            file.write_all(bytes).map_err(|cause| error!(Io, "{cause}"))
        }
        let (header, is_fortran) = self.npy_header()?;
        put(&header, file)?;
        let copy = match self.desc().dtype() {
            DType::F16 | DType::BF16 => copy::<f16>,
            DType::F32 => copy::<f32>,
            DType::F64 => copy::<f64>,
            DType::U8 => copy::<u8>,
            DType::I32 => copy::<i32>,
            DType::I64 => copy::<i64>,
        };
        let (view, len) = (if is_fortran { self.part(&reversed(self.desc())?, 0)? } else { *self }, self.desc().len());
        if len <= PIECE || !view.desc().is_contiguous() {
            return copy(view, file);
        }
        let flat = view.reshape(&[len])?;
        (0..len).step_by(PIECE).try_for_each(|start| copy(flat.narrow(0, start, PIECE.min(len - start))?, file))
    }

    /// What comes before the payload, and whether that is in Fortran order.
    fn npy_header(&self) -> Result<(Vec<u8>, bool)> {
        let (desc, dtype) = (self.desc(), self.desc().dtype());
        let code = CODES.iter().find(|&&(_, known)| known == dtype);
        let (code, _) = code.ok_or_else(|| error!(Unsupported, ".npy has no {dtype}; convert it first"))?;
        let is_fortran = !desc.is_contiguous() && reversed(desc)?.is_contiguous();
        Ok((Header { is_fortran, ..Header::new(code, desc.sizes()) }.to_bytes(), is_fortran))
    }
}

fn reversed(desc: &TensorDesc) -> Result<TensorDesc> {
    desc.permute(&Vec::from_iter((0..desc.rank()).rev()))
}

/// The header's text, and the payload.
fn split(file: &[u8]) -> Result<(&str, &[u8])> {
    let (length, rest) = match file.strip_prefix(MAGIC) {
        Some(&[1, 0, a, b, ref rest @ ..]) => (u32::from_le_bytes([a, b, 0, 0]), rest),
        Some(&[2 | 3, 0, a, b, c, d, ref rest @ ..]) => (u32::from_le_bytes([a, b, c, d]), rest),
        _ => return Err(error!(InvalidArgument, "these bytes do not start as a .npy file of version 1, 2 or 3 does")),
    };
    let parts = rest.split_at_checked(length as usize);
    let (header, payload) = parts.ok_or_else(|| error!(InvalidArgument, "the .npy file ends within its header"))?;
    Ok((str::from_utf8(header).map_err(|_| error!(InvalidArgument, "the .npy header is not text"))?, payload))
}

/// The value of `key` in the header's dictionary, up to one of `ends`.
fn field<'a>(header: &'a str, key: &str, ends: &[char]) -> Result<&'a str> {
    let value = || header.split_once(key)?.1.strip_prefix(QUOTES)?.trim_start().strip_prefix(':')?.split_once(ends);
    value().map(|(value, _)| value.trim()).ok_or_else(|| error!(InvalidArgument, "the .npy header has no {key}"))
}
