//! Each way in which a file may say the same thing.

use kernite_onnx::proto::*;
use kernite_onnx::{Dimension, ElementType, Session};

use crate::notation::*;

#[test]
fn nodes_run_in_any_order() {
    let shuffled = graph("x", &["y = Mul b a", "b = Add a two", "two = Constant value_float:2.0", "a = Neg x"], "y");
    assert_gives(&model(NEWEST, shuffled), "f=1,3", "f=-1,3");
}

#[test]
fn a_long_chain_in_reverse_needs_no_deep_stack() {
    let nodes = Vec::from_iter((0..50_000).rev().map(|at| format!("v{} = Neg v{at}", at + 1)));
    let chain = model(NEWEST, graph("v0", &Vec::from_iter(nodes.iter().map(String::as_str)), "v50000"));
    assert_eq!(format!("{:?}", read(&chain).unwrap()), "ModelFile(50000 nodes)");
}

#[test]
fn values_are_read_from_the_field_for_their_type() {
    let two = |data_type| TensorProto { dims: vec![2], data_type, ..TensorProto::default() };
    for (tensor, zeros, sum) in [
        (TensorProto { float_data: vec![1.5, -2.0], ..two(1) }, "f=0,0", "f=1.5,-2"),
        (TensorProto { double_data: vec![1.5, -2.0], ..two(11) }, "d=0,0", "d=1.5,-2"),
        (TensorProto { int32_data: vec![0x3e00, 0xc000], ..two(10) }, "h=0,0", "h=1.5,-2"),
        (TensorProto { int32_data: vec![-128, 7], ..two(3) }, "s=0,0", "s=-128,7"),
        (TensorProto { int64_data: vec![-1 << 40, 7], ..two(7) }, "i=0,0", "i=-1099511627776,7"),
    ] {
        assert_gives(&adding(tensor), zeros, sum);
    }
}

#[test]
fn a_sparse_initialiser_has_flat_indices_or_coordinates() {
    for indices in ["i=1,5", "i[2,2]=0,1,1,2"] {
        let [values, indices] = ["f=7,9", indices].map(|text| Some(TensorProto::from_array("w", &array(text))));
        let sparse_initializer = vec![SparseTensorProto { values, indices, dims: vec![2, 3] }];
        let sparse = model(NEWEST, GraphProto { sparse_initializer, ..graph("x", &["y = Add x w"], "y") });
        assert_gives(&sparse, "f=1", "f[2,3]=1,8,1,1,1,10");
    }
}

#[test]
fn an_initialiser_is_no_input_and_a_negative_size_is_free() {
    let mut old = adding(TensorProto::from_array("", &array("f=1")));
    let free = ValueInfoProto::tensor("x", ElementType::F32, Some(&[Dimension::Fixed(usize::MAX)]));
    old.graph.as_mut().unwrap().input = vec![ValueInfoProto::tensor("w", ElementType::F32, None), free];
    assert_eq!(Vec::from_iter(read(&old).unwrap().inputs().iter().map(ToString::to_string)), ["x: float32[?]"]);
}

#[test]
fn external_data_is_read_at_any_offset_and_through_links() {
    let (folder, weights) = (tempfile::tempdir().unwrap(), array("f[5000]"));
    let path = |name: &str| folder.path().join(name);
    std::fs::create_dir_all(path("model/data")).unwrap();
    std::fs::write(path("blob"), [&[0; 3], weights.as_bytes()].concat()).unwrap();
    #[cfg(unix)]
    std::os::unix::fs::symlink(path("blob"), path("model/data/w")).unwrap();
    #[cfg(not(unix))]
    std::fs::hard_link(path("blob"), path("model/data/w")).unwrap();
    for location in ["data/w", "./data/w", "data\\w"] {
        let model = adding(external(5000, &[("location", location), ("offset", "3")]));
        std::fs::write(path("model/m.onnx"), model.encode_to_vec()).unwrap();
        let session = Session::open(&cpu(), path("model/m.onnx")).unwrap();
        assert_eq!(session.run([("x", array("f=0"))]).unwrap()[0], weights);
    }
}

#[test]
fn functions_take_attributes_defaults_and_optional_inputs() {
    let mut leaky = function("Leaky", graph("a top", &["b = LeakyRelu a alpha:0.0", "c = Clip b - top"], "c"));
    leaky.node[0].attribute[0].ref_attr_name = "slope".into();
    leaky.attribute_proto.push(AttributeProto::from_float("slope", 0.5));
    let mut outer = function("Outer", graph("a", &["b = own.Leaky a slope:0.0"], "b"));
    outer.node[0].attribute[0].ref_attr_name = "passed".into();
    let calls =
        graph("x one", &["a = own.Leaky x one slope:0.25", "b = own.Outer x", "c = own.Outer x passed:2.0"], "a b c");
    let model = ModelProto { functions: vec![outer, leaky], ..model(NEWEST, calls) };
    assert_gives(&model, "f=-4,4 f[]=1", "f=-1,1 f=-2,4 f=-8,4");
}

#[test]
fn a_branch_reads_values_that_come_later_in_the_file() {
    let branches = vec![("then_branch", graph("", &["t = Add n n"], "t")), ("else_branch", graph("", &[], "n"))];
    let node = vec![with_graphs("y = If c", branches), node("n = Neg x")];
    let model = model(NEWEST, GraphProto { node, ..graph("x c", &[], "y") });
    assert_gives(&model, "f=1,2 b=1", "f=-2,-4");
    assert_gives(&model, "f=1,2 b=0", "f=-1,-2");
}

#[test]
fn a_loop_ends_by_its_count_or_its_condition() {
    assert_gives(&doubling(), "f=1,2 i[]=2 f[]=100", "f=4,8 f[2,2]=2,4,4,8");
    assert_gives(&doubling(), "f=1,2 i[]=9 f[]=7", "f=8,16 f[3,2]=2,4,4,8,8,16");
    assert_gives(&doubling(), "f=1,2 i[]=0 f[]=7", "f=1,2 f[0,2]");
}

#[test]
fn a_scan_runs_along_any_axis_in_either_direction() {
    let body = graph("sum item", &["next = Add sum item", "out = Neg next"], "next out");
    let text = "total all = Scan start x num_scan_inputs:1 scan_input_axes:[1] scan_input_directions:[1] scan_output_axes:[-1]";
    let node = vec![with_graphs(text, vec![("body", body)])];
    let model = model(NEWEST, GraphProto { node, ..graph("start x", &[], "total all") });
    assert_gives(&model, "f=0,0 f[2,3]=1,2,3,4,5,6", "f=6,15 f[2,3]=-3,-5,-6,-6,-11,-15");
}

#[test]
fn sequences_are_split_mapped_and_joined() {
    let nodes = [
        "two = Constant value_int:2",
        "zero = Constant value_int:0",
        "parts = SplitToSequence x two",
        "fewer = SequenceErase mapped zero",
        "more = SequenceInsert fewer x",
        "count = SequenceLength more",
        "first = SequenceAt mapped zero",
        "y = ConcatFromSequence more axis:0",
    ];
    let mut main = graph("x", &nodes, "y count first");
    main.node.push(with_graphs("mapped = SequenceMap parts", vec![("body", graph("a", &["b = Neg a"], "b"))]));
    assert_gives(&model(NEWEST, main), "f=1,2,3", "f=-3,1,2,3 i[]=2 f=-1,-2");
}
