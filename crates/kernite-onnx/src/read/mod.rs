//! Reads an ONNX file into a [`Model`].

mod build;
mod contrib;
mod files;
mod functions;
mod sort;
mod survey;
mod tensor;
mod upgrade;

use std::path::Path;

use bytes::Bytes;
use prost::Message;

pub(crate) use self::files::Files;
use self::tensor::Tensors;
use crate::error::{Result, error};
use crate::graph::Model;
use crate::proto::ModelProto;

/// Reads the model at `path`. Its large weights stay in the mapped files.
pub(crate) fn from_path(path: &Path) -> Result<(Model, Files)> {
    let mut files = Files::beside(path);
    let bytes = files.open(path)?;
    decode(bytes, files).map_err(|error| error.within(path.display()))
}

/// Reads a model that has no external data. Its large weights stay in `bytes`.
pub(crate) fn from_bytes(bytes: Bytes) -> Result<(Model, Files)> {
    decode(bytes, Files::default())
}

fn decode(bytes: Bytes, mut files: Files) -> Result<(Model, Files)> {
    survey::check(&bytes)?;
    let tensors = Tensors::new(&mut files, bytes.len());
    let proto = ModelProto::decode(bytes).map_err(|cause| error!("this is not a valid ONNX model: {cause}"))?;
    let model = build::model(&proto, tensors)?;
    drop(proto);
    files.release_all();
    Ok((model, files))
}
