//! Each fault of a file gets an error that names it.

use kernite_onnx::proto::*;
use kernite_onnx::{ModelFile, Session};

use crate::notation::*;

#[test]
fn foreign_files_are_named() {
    for (bytes, cause) in [
        (&b""[..], "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n", "Git LFS pointer"),
        (b"PK\x03\x04\0\0\x08\x08", "zip archive"),
        (b"<!DOCTYPE html>", "web page"),
        (b"\x08\x01\0\0\0\0\0\0{\"w\":", "safetensors"),
        (b"Entry not found", "not an ONNX model"),
    ] {
        assert_fails(ModelFile::from_bytes(bytes), cause);
    }
    let folder = tempfile::tempdir().unwrap();
    assert_fails(ModelFile::open(folder.path()), "not a plain file");
    assert_fails(ModelFile::open(folder.path().join("none.onnx")), "none.onnx");
}

#[test]
fn no_prefix_of_a_model_passes_for_one() {
    let bytes = adding(TensorProto::from_array("", &array("f[40]"))).encode_to_vec();
    (0..bytes.len()).for_each(|len| assert!(ModelFile::from_bytes(bytes[..len].to_vec()).is_err(), "{len} bytes"));
    assert_fails(ModelFile::from_bytes(bytes[..100].to_vec()), "truncated");
}

#[test]
fn a_graph_must_be_sound() {
    for (nodes, cause) in [
        (&["a = Add x y", "y = Neg a"][..], "cycle"),
        (&["y = Add x y"], "cycle through Add"),
        (&["y = Add x z"], "nothing defines the value \"z\""),
        (&["y = Neg x", "y = Abs x"], "\"y\" is defined twice"),
        (&["z = Neg x"], "nothing defines the value \"y\""),
        (&["y = Constant value_string:hello"], "strings"),
    ] {
        assert_fails(read(&model(NEWEST, graph("x", nodes, "y"))), cause);
    }
    for opset in [6, NEWEST + 1] {
        assert_fails(read(&model(opset, graph("x", &["y = Neg x"], "y"))), &format!("opset is {opset}"));
    }
}

#[test]
fn a_tensor_must_have_the_data_that_its_sizes_take() {
    let sound = TensorProto::from_array("", &array("f[4]"));
    for (tensor, cause) in [
        (TensorProto { dims: vec![5], ..sound.clone() }, "takes 20 bytes, but its data has 16"),
        (TensorProto { dims: vec![1 << 31], raw_data: Bytes::new(), ..sound.clone() }, "but its data has 0"),
        (TensorProto { dims: vec![1 << 40, 1 << 40], ..sound.clone() }, "past the limit"),
        (TensorProto { dims: vec![-4], ..sound.clone() }, "negative"),
        (TensorProto { data_type: 8, ..sound }, "string"),
    ] {
        assert_fails(read(&adding(tensor)), cause);
    }
    let [values, indices] = ["f=1", "i=4"].map(|text| Some(TensorProto::from_array("w", &array(text))));
    for (size, cause) in [(4, "has a value at [4]"), (1 << 31, "past the limit")] {
        let sparse = SparseTensorProto { values: values.clone(), indices: indices.clone(), dims: vec![size] };
        assert_fails(
            read(&model(NEWEST, GraphProto { sparse_initializer: vec![sparse], ..graph("", &[], "w") })),
            cause,
        );
    }
}

#[test]
fn external_data_must_be_whole_and_inside_the_folder() {
    let folder = tempfile::tempdir().unwrap();
    let path = |name: &str| folder.path().join(name);
    std::fs::create_dir(path("model")).unwrap();
    ["outside", "model/w"].iter().for_each(|name| std::fs::write(path(name), [0; 16]).unwrap());
    std::fs::write(path("model/pointer"), "version https://git-lfs.github.com/spec/v1\n").unwrap();
    for (entries, cause) in [
        (&[("location", "../outside")][..], "outside the model's folder"),
        (&[("location", "..\\outside")], "outside the model's folder"),
        (&[("location", path("outside").to_str().unwrap())], "outside the model's folder"),
        (&[("location", "missing")], "cannot read"),
        (&[("location", "pointer")], "Git LFS pointer"),
        (&[("location", "w"), ("offset", "4")], "which has only 16"),
        (&[("location", "w"), ("offset", "-4")], "offset is \"-4\""),
        (&[("location", "w"), ("length", "8")], "takes 16 bytes, but its data has 8"),
        (&[], "no location"),
    ] {
        std::fs::write(path("model/m.onnx"), adding(external(4, entries)).encode_to_vec()).unwrap();
        assert_fails(ModelFile::open(path("model/m.onnx")), cause);
    }
    assert_fails(read(&adding(external(4, &[("location", "w")]))), "opened by its path");
}

#[cfg(unix)]
#[test]
fn a_file_that_is_cut_under_a_session_gives_an_error() {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(file.path(), adding(TensorProto::from_array("", &array("f[9000]"))).encode_to_vec()).unwrap();
    let session = Session::open(&cpu(), file.path()).unwrap();
    file.as_file().set_len(0).unwrap();
    assert_fails(session.run([("x", array("f=0"))]), "has changed since the model was opened");
}

#[test]
fn nesting_has_a_limit_and_runs_up_to_it() {
    let nested = |depth: usize| {
        let wrap = |inner: GraphProto, level: usize| {
            let branches = vec![("then_branch", inner), ("else_branch", graph("", &[], "x"))];
            GraphProto {
                node: vec![with_graphs(&format!("v{level} = If c"), branches)],
                ..graph("", &[], &format!("v{level}"))
            }
        };
        let outer = (0..depth).fold(graph("", &["n = Neg x"], "n"), wrap);
        model(NEWEST, GraphProto { input: graph("x c", &[], "").input, ..outer })
    };
    assert_gives(&nested(24), "f=1 b=1", "f=-1");
    [25, 60].iter().for_each(|&depth| assert_fails(read(&nested(depth)), "limit of 24 deep"));
}

#[test]
fn functions_cannot_expand_without_end() {
    let calling = |functions| read(&ModelProto { functions, ..model(NEWEST, graph("x", &["y = own.F0 x"], "y")) });
    assert_fails(calling(vec![function("F0", graph("a", &["b = own.F0 a"], "b"))]), "calls itself");
    let fourfold = |level: usize| {
        let calls = ["b = own.@ a", "c = own.@ b", "d = own.@ c", "e = own.@ d"]
            .map(|call| call.replace('@', &format!("F{}", level + 1)));
        function(&format!("F{level}"), graph("a", &calls.each_ref().map(String::as_str), "e"))
    };
    assert_fails(calling((0..20).map(fourfold).collect()), "past the limit of 1048576 nodes");
}

#[test]
fn a_loop_cannot_run_without_end() {
    let node = vec![with_graphs("y = Loop - - x", vec![("body", graph("step going v", &[], "going v"))])];
    assert_fails(
        run(&model(NEWEST, GraphProto { node, ..graph("x", &[], "y") }), "f=1"),
        "past the limit of 1048576 iterations",
    );
}
