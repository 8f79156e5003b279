//! Inputs, changing shapes, threads and errors.

use kernite::{DType, Tensor, TensorDesc, View};
use kernite_onnx::proto::{NodeProto, ValueInfoProto};
use kernite_onnx::{Array, Dimension, ElementType, Input, Precision, Session};
use testkit::{Random, devices};

use crate::builder::{Builder, assert_close, cpu, floats, int, ints, list};

#[test]
fn threads_share_a_session_across_more_lengths_than_it_keeps() {
    let mut b = Builder::new(0);
    let (x, w, filter) = (b.input(&[1, 1, 40]), b.weight(&[40, 48]), b.weight(&[32, 48, 3]));
    let rows = b.node("MatMul", &[&x, &w], &[]);
    let planes = b.node("Transpose", &[&rows], &[ints("perm", &[0, 2, 1])]);
    let y = b.node("Conv", &[&planes, &filter], &[ints("pads", &[1, 1])]);
    let session = b.session(&cpu(), Precision::F32, &[&y]);
    std::thread::scope(|scope| {
        for thread in 0..3 {
            let (b, session, x, y) = (&b, &session, &x, &y);
            scope.spawn(move || {
                for length in (1..45).map(|turn| turn * (thread + 1) % 97 + 1) {
                    let feeds = vec![(x.clone(), floats(&mut Random::new(thread as u64), &[1, length, 40]))];
                    let right =
                        Builder { graph: b.graph.clone(), feeds: feeds.clone(), ..Builder::new(0) }.one_by_one(y);
                    assert_close(&session.run(feeds).unwrap()[0], &right, 1e-4, &format!("length {length}"));
                }
            });
        }
    });
}

#[test]
fn sizes_may_follow_from_values() {
    let mut b = Builder::new(0);
    let (x, count) = (b.input(&[400]), b.given(list(&[0])));
    let (doubled, zero) = (b.with_number("Mul", &x, 2.0), b.list(&[0]));
    let end = b.node("ReduceSum", &[&count], &[]);
    let head = b.node("Slice", &[&doubled, &zero, &end], &[]);
    let is_high = b.with_number("Greater", &head, 5.0);
    let places = b.node("NonZero", &[&is_high], &[]);
    let y = b.node("Gather", &[&doubled, &places], &[]);
    let counting = Array::from_vec(&[400], Vec::from_iter((0..400).map(|it| it as f32))).unwrap();
    for device in devices() {
        let session = b.session(device, Precision::F32, &[&y]);
        for (parts, right) in
            [([2, 3], &[6.0, 8.0][..]), ([4, 2], &[6.0, 8.0, 10.0]), ([1, 0], &[]), ([2, 3], &[6.0, 8.0])]
        {
            let got = session.run([(&x, &counting), (&count, &list(&parts))]).unwrap();
            assert_eq!((got[0].sizes(), &*got[0].elements::<f32>().unwrap()), (&[1, right.len()][..], right));
        }
    }
}

#[test]
fn views_of_any_strides_go_in_and_tensors_come_out() {
    let mut b = Builder::new(0);
    let x = b.input(&[1]);
    let y = b.node("Neg", &[&x], &[]);
    let (desc, values) = (TensorDesc::new(DType::F32, &[2, 3]).unwrap(), [1.0f32, 2.0, 3.0, 4.0, 5.0, 6.0]);
    for device in devices() {
        let (session, tensor) =
            (b.session(device, Precision::F32, &[&y, &x]), Tensor::from_slice(device, &desc, &values).unwrap());
        for view in [tensor.view(), View::from_slice(&desc, &values).unwrap()] {
            let outputs = session.run_on_device(device.stream(), [(&x, view.permute(&[1, 0]).unwrap())]).unwrap();
            assert_eq!(outputs[0].1.to_vec::<f32>().unwrap(), [-1.0, -4.0, -2.0, -5.0, -3.0, -6.0]);
            assert_eq!(outputs[1].1.to_vec::<f32>().unwrap(), [1.0, 4.0, 2.0, 5.0, 3.0, 6.0]);
        }
    }
}

#[test]
fn a_bad_input_is_named_and_the_session_goes_on() {
    let mut b = Builder::new(0);
    let shape = [Dimension::Free("batch".into()), Dimension::Fixed(2)];
    b.graph.input.push(ValueInfoProto::tensor("ids", ElementType::I64, Some(&shape)));
    let table = b.constant(&Array::from_vec(&[3], vec![10.0f32, 20.0, 30.0]).unwrap());
    let y = b.node("Gather", &[&table, "ids"], &[int("axis", 0)]);
    let pair = |values: [i64; 2]| Input::from(Array::from_vec(&[1, 2], values.to_vec()).unwrap());
    for device in devices() {
        let session = b.session(device, Precision::F32, &[&y]);
        for (inputs, words) in [
            (vec![], "an input is missing; expected ids: int64[batch, 2]"),
            (vec![("id", pair([0, 0]))], "no input \"id\"; it takes [\"ids\"]"),
            (vec![("ids", pair([0, 0])); 2], "\"ids\" is given twice"),
            (vec![("ids", list(&[0, 0]).into())], "\"ids\" is int64[2]; expected ids: int64[batch, 2]"),
            (vec![("ids", Array::from_vec(&[1, 2], vec![0i32; 2]).unwrap().into())], "is int32[1, 2]; expected"),
            (vec![("ids", pair([0, 3]))], "Gather \"value0\": the index 3 is out of range for an axis of size 3"),
            (vec![("ids", pair([-4, 0]))], "the index -4 is out of range"),
        ] {
            let message = session.run(inputs).unwrap_err().to_string();
            assert!(message.contains(words), "{message}");
        }
        assert_eq!(*session.run([("ids", pair([-1, 0]))]).unwrap()[0].elements::<f32>().unwrap(), [30.0, 10.0]);
    }
}

#[test]
fn one_error_lists_every_unsupported_operator() {
    let mut b = Builder::new(0);
    let x = b.input(&[1]);
    b.graph
        .node
        .extend([NodeProto::new("Frobnicate", &[&x], &["a"], vec![]), NodeProto::new("Blur", &["a"], &["b"], vec![])]);
    let message = Session::from_bytes(&cpu(), b.bytes(&["b"])).unwrap_err().to_string();
    assert_eq!(message, "the model has unsupported operators: Blur, Frobnicate");
}

#[test]
fn npy_files_of_either_order_give_the_same_array() {
    let array = Array::from_vec(&[2, 3], vec![1i16, 2, 3, 4, 5, 258]).unwrap();
    assert_eq!(Array::from_npy(&array.to_npy().unwrap()).unwrap(), array);
    let header = b"{'descr': '>i2', 'fortran_order': True, 'shape': (2, 3), }\n";
    let file =
        [&b"\x93NUMPY\x01\x00"[..], &[header.len() as u8, 0], header, &[0, 1, 0, 4, 0, 2, 0, 5, 0, 3, 1, 2]].concat();
    assert_eq!(Array::from_npy(&file).unwrap(), array);
    assert!(Array::from_npy(&file[..file.len() - 1]).unwrap_err().to_string().contains("takes 12 bytes"));
}
