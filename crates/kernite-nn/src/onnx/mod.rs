//! Models as ONNX files, and what those say about their classes and their pictures.

mod layers;
mod metadata;
mod writer;

use std::borrow::Cow;
use std::path::Path;

use kernite_onnx::proto::{GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto};
use kernite_onnx::{Dimension, ElementType};

pub(crate) use self::metadata::described;

use self::writer::{Form, Writer};
use crate::error::{Result, ensure};
use crate::{Model, Weights, files, room};

const OPSET: i64 = 18;
/// The version of the format that came with that opset.
const IR_VERSION: i64 = 8;
/// Of any Protocol Buffers message.
const MAX_BYTES: usize = i32::MAX as usize;

impl Model {
    /// The bytes of an ONNX file, with the classes and preprocessing in its metadata. It holds no custom layer.
    ///
    /// Its input is f32 `[batch, channels, height, width]`, of normalised pixels, with any size of batch.
    pub fn to_onnx(&self, weights: &Weights) -> Result<Vec<u8>> {
        let proto = self.to_proto(weights)?;
        let bytes = proto.encoded_len();
        ensure!(Model: bytes <= MAX_BYTES, "the model takes {bytes} bytes, but an ONNX file holds at most {MAX_BYTES}");
        encoded(&proto)
    }

    /// Writes [that file](Self::to_onnx), atomically.
    pub fn export(&self, weights: &Weights, path: impl AsRef<Path>) -> Result<()> {
        files::replace(path.as_ref(), &self.to_onnx(weights)?)
    }

    pub(crate) fn to_proto(&self, weights: &Weights) -> Result<ModelProto> {
        let weights = &*self.adopt(Cow::Borrowed(weights))?;
        room::require(weights.bytes(), "a copy of the weights")?;
        // An array may be named as the input or the output is.
        let [input, output] = ["input", "output"].map(|name| match weights.get(name) {
            Some(_) => format!("{name}."),
            None => name.into(),
        });
        let proto = GraphProto { name: "kernite".into(), ..GraphProto::default() };
        let values = [(0, vec![(Form::Image, input.clone())])].into();
        let mut writer = Writer { graph: &self.graph, weights, proto, layer: "", values };
        self.graph.nodes.iter().try_for_each(|node| writer.add(node))?;
        let shape = self.output();
        let (form, sizes) = if shape[1..] == [1, 1] { (Form::Flat, &shape[..1]) } else { (Form::Image, &shape[..]) };
        let last = writer.read(self.graph.last().output, form)?;
        let mut graph = writer.proto;
        match graph.node.last_mut().filter(|node| node.output == [&*last]) {
            Some(node) => node.output = vec![output.clone()],
            None => graph.node.push(NodeProto::new("Identity", &[&last], &[&output], Vec::new())),
        }
        (graph.input, graph.output) = (vec![batch_of(&input, &self.input)], vec![batch_of(&output, sizes)]);
        Ok(ModelProto {
            ir_version: IR_VERSION,
            producer_name: "kernite".into(),
            producer_version: env!("CARGO_PKG_VERSION").into(),
            graph: Some(graph),
            opset_import: vec![OperatorSetIdProto { domain: String::new(), version: OPSET }],
            metadata_props: metadata::entries(self),
            ..ModelProto::default()
        })
    }
}

/// Of any size.
pub(crate) fn encoded(proto: &ModelProto) -> Result<Vec<u8>> {
    room::require(proto.encoded_len(), "a copy of the weights").map(|()| proto.encode_to_vec())
}

fn batch_of(name: &str, sizes: &[usize]) -> ValueInfoProto {
    let axes = [Dimension::Free("batch".into())].into_iter().chain(sizes.iter().copied().map(Dimension::Fixed));
    ValueInfoProto::tensor(name, ElementType::F32, Some(&axes.collect::<Vec<_>>()))
}
