//! `kernite run`.

use std::fs;

use kernite_onnx::proto::{GraphProto, Message, ModelProto, NodeProto, OperatorSetIdProto, ValueInfoProto};
use kernite_onnx::{Array, Dimension, ElementType};

use super::{assert_refused, kernite};

/// A folder with `m.onnx`, whose outputs are `operator` of `x` and its negation, and an input for it in `x.npy`.
fn folder(operator: &str) -> tempfile::TempDir {
    let shape = [Dimension::Free("batch".into()), Dimension::Fixed(2)];
    let value = |name| ValueInfoProto::tensor(name, ElementType::F32, Some(&shape));
    let node =
        vec![NodeProto::new(operator, &["x"], &["../a/b"], vec![]), NodeProto::new("Neg", &["x"], &["A:b"], vec![])];
    let graph =
        GraphProto { node, input: vec![value("x")], output: vec![value("../a/b"), value("A:b")], ..Default::default() };
    let opset_import = vec![OperatorSetIdProto { domain: String::new(), version: 17 }];
    let model = ModelProto { ir_version: 8, graph: Some(graph), opset_import, ..Default::default() };
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("m.onnx"), model.encode_to_vec()).unwrap();
    let x = Array::from_vec(&[1, 2], vec![-1.0f32, 2.0]).unwrap();
    fs::write(folder.path().join("x.npy"), x.to_npy().unwrap()).unwrap();
    folder
}

#[test]
fn outputs_get_files_of_their_own_inside_the_folder() {
    let folder = folder("Relu");
    for input in ["x.npy", "x=x.npy"] {
        kernite(folder.path(), &format!("run m.onnx --device cpu --input {input} --out results")).unwrap();
        let read = |name: &str| Array::from_npy(&fs::read(folder.path().join("results").join(name)).unwrap()).unwrap();
        assert_eq!(*read("a_b.npy").elements::<f32>().unwrap(), [0.0, 2.0]);
        assert_eq!(*read("A_b-2.npy").elements::<f32>().unwrap(), [1.0, -2.0]);
        assert_eq!(fs::read_dir(folder.path().join("results")).unwrap().count(), 2);
    }
}

#[test]
fn made_up_inputs_take_the_sizes_asked_for() {
    let folder = folder("Relu");
    for (flags, sizes) in
        [("--steps", "[1, 2]"), ("--profile --shape batch=8", "[8, 2]"), ("--profile --shape x=3x2", "[3, 2]")]
    {
        let text = kernite(folder.path(), &format!("run m.onnx --device cpu {flags}")).unwrap();
        assert!(text.contains(&format!("A:b: float32{sizes}")) && text.contains("\nRelu "), "{text}");
    }
}

#[test]
fn faults_are_named() {
    let folder = folder("Frobnicate");
    let info = kernite(folder.path(), "run m.onnx --info").unwrap();
    assert!(
        info.contains("input  x: float32[batch, 2]") && info.contains("unsupported operators: Frobnicate"),
        "{info}"
    );
    assert_refused(folder.path(), "run m.onnx --device cpu", "unsupported operators: Frobnicate");
    assert_refused(folder.path(), "run m.onnx --shape rows=2", "no such input or free axis");
    assert_refused(folder.path(), "run m.onnx --shape batch=99999999999", "the limit is");
    assert_refused(folder.path(), "run m.onnx --input x=m.onnx", "m.onnx: these bytes do not start as a .npy file");
    assert_refused(folder.path(), "run m.onnx --input x=gone.npy", "gone.npy: No such file");
}
