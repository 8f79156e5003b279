//! Looks over a file's bytes before they are decoded: what they are, whether they are whole, and what they would cost.

use crate::error::{Error, Result, ensure, error};
use crate::proto::{AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, ValueInfoProto};

/// Protobuf's own limit. Larger models keep their weights as external data.
const MAX_FILE_BYTES: usize = i32::MAX as usize;
/// The memory that the decoded messages may take, without the tensors' values.
const MAX_STRUCTURE_BYTES: usize = 1 << 30;
/// How deep graphs and function calls may lie within each other.
pub(super) const MAX_NESTING: usize = 24;

pub(super) const LFS_SIGNATURE: &[u8] = b"version https://git-lfs";
pub(super) const LFS_POINTER: &str = "a Git LFS pointer, which `git lfs pull` replaces with the real file";

/// What is often mistaken for a model, with the bytes that tell it and where they lie.
const FOREIGN: [(usize, &[u8], &str); 11] = [
    (0, LFS_SIGNATURE, LFS_POINTER),
    (0, b"PK\x03\x04", "a zip archive, such as a PyTorch or Keras checkpoint"),
    (0, b"\x1f\x8b", "compressed with gzip"),
    (0, b"\x89HDF", "an HDF5 file"),
    (0, b"\x93NUMPY", "a NumPy array"),
    (0, b"GGUF", "a GGUF file"),
    (0, b"<", "a web page or other markup"),
    (0, b"{", "JSON"),
    (4, b"ORTM", "in ONNX Runtime's own format"),
    (4, b"TFL3", "a TensorFlow Lite model"),
    (6, b"\0\0{", "a safetensors file"),
];

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Model,
    Function,
    Graph,
    Node,
    Attribute,
    Sparse,
    Tensor,
    ValueInfo,
    Type,
    OptionalType,
    TensorType,
    Shape,
}

impl Kind {
    /// The kind of the message in a field, if it has parts of its own to count, and the memory that it takes.
    fn field(self, tag: u64) -> (Option<Self>, usize) {
        use Kind::*;
        match (self, tag) {
            (Model, 7) | (Attribute, 6) => (Some(Graph), size_of::<GraphProto>()),
            (Model, 25) => (Some(Function), size_of::<FunctionProto>()),
            (Graph, 1) | (Function, 7) => (Some(Node), size_of::<NodeProto>()),
            (Node, 5) | (Function, 11) => (Some(Attribute), size_of::<AttributeProto>()),
            (Graph, 5) | (Attribute, 5) | (Sparse, 1 | 2) => (Some(Tensor), size_of::<TensorProto>()),
            (Graph, 15) | (Attribute, 22) => (Some(Sparse), 2 * size_of::<TensorProto>()),
            (Graph, 11 | 12) => (Some(ValueInfo), size_of::<ValueInfoProto>()),
            (ValueInfo, 2) | (OptionalType, 1) => (Some(Type), size_of::<ValueInfoProto>()),
            (Type, 9) => (Some(OptionalType), 0),
            (Type, 1) => (Some(TensorType), 0),
            (TensorType, 2) => (Some(Shape), 0),
            _ => (None, 2 * size_of::<String>()),
        }
    }
}

pub(super) fn check(bytes: &[u8]) -> Result<()> {
    ensure!(!bytes.is_empty(), "this is not an ONNX model: it is empty");
    // Every exporter writes the IR version first, so a model is never taken for anything else.
    let starts_as_model = matches!(bytes, [0x08, _, 0x12 | 0x1a | 0x22 | 0x28 | 0x32 | 0x3a | 0x42, ..]);
    let found = FOREIGN.iter().find(|(at, mark, _)| bytes.get(*at..).is_some_and(|rest| rest.starts_with(mark)));
    if let (false, Some((.., what))) = (starts_as_model, found) {
        return Err(error!("this is not an ONNX model: it is {what}"));
    }
    ensure!(
        bytes.len() <= MAX_FILE_BYTES,
        "a model of {} bytes is past the limit of 2 GiB; save its weights as external data",
        bytes.len()
    );
    Survey { starts_as_model, cost: 0 }.message(bytes, Kind::Model, 0)
}

struct Survey {
    starts_as_model: bool,
    cost: usize,
}

impl Survey {
    fn message(&mut self, mut bytes: &[u8], kind: Kind, depth: usize) -> Result<()> {
        // A nested graph lies in an attribute of a node, and a value's shape is five messages below its graph.
        ensure!(depth <= 3 * MAX_NESTING + 6, "graphs are nested past the limit of {MAX_NESTING} deep");
        while !bytes.is_empty() {
            let key = varint(&mut bytes).ok_or_else(|| self.broken(kind == Kind::Model))?;
            let length = match key & 7 {
                0 => varint(&mut bytes).map(|_| 0),
                1 => Some(8),
                2 => varint(&mut bytes).and_then(|length| usize::try_from(length).ok()),
                5 => Some(4),
                _ => return Err(self.broken(false)),
            };
            let field = length.and_then(|length| bytes.split_off(..length));
            let field = field.ok_or_else(|| self.broken(kind == Kind::Model))?;
            if key & 7 == 2 {
                let (inner, cost) = kind.field(key >> 3);
                self.cost += cost;
                ensure!(self.cost <= MAX_STRUCTURE_BYTES, "the model's nodes and names are past the limit of 1 GiB");
                inner.map_or(Ok(()), |inner| self.message(field, inner, depth + 1))?;
            }
        }
        Ok(())
    }

    fn broken(&self, at_the_end: bool) -> Error {
        match (self.starts_as_model, at_the_end) {
            (true, true) => error!("the model is truncated: it ends in the middle of a field"),
            (true, false) => error!("the model is damaged: a field does not fit the message that holds it"),
            (false, _) => error!("this is not an ONNX model"),
        }
    }
}

fn varint(bytes: &mut &[u8]) -> Option<u64> {
    let length = bytes.iter().take(10).position(|byte| byte & 0x80 == 0)? + 1;
    Some(bytes.split_off(..length)?.iter().rev().fold(0, |value, byte| value << 7 | u64::from(byte & 0x7f)))
}
