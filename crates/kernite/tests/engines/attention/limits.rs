//! What attention refuses, and what it promises beyond its values.

use kernite::op::{Attention, Diagonal};
use kernite::{AttentionInputs, DType, Device, DeviceKind, Result, Tensor, TensorDesc};
use testkit::{Array, devices, reference};

fn floats(sizes: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::F32, sizes).unwrap()
}

fn indices(sizes: &[usize]) -> TensorDesc {
    TensorDesc::new(DType::I32, sizes).unwrap()
}

#[track_caller]
fn assert_says<T>(outcome: Result<T>, words: &str) {
    let message = outcome.err().expect("it was accepted").to_string();
    assert!(message.contains(words), "{message}");
}

#[test]
fn impossible_sizes_are_named() -> Result<()> {
    let (x, plain) = (floats(&[2, 4, 5, 8]), Attention::new());
    let keys = |sizes: &[usize]| plain.forward(&x, &floats(sizes), &x);
    assert_says(keys(&[4, 5, 8]), "k has sizes [4, 5, 8]; expected [batch, heads, length, width]");
    assert_says(keys(&[3, 4, 5, 8]), "q has a batch of 2, but k of 3");
    assert_says(keys(&[2, 3, 5, 8]), "q has 4 heads, which is no multiple of the 3 of k");
    assert_says(keys(&[2, 0, 5, 8]), "no multiple of the 0 of k");
    assert_says(keys(&[2, 4, 6, 8]), "k has a length of 6, but v of 5");
    assert_says(keys(&[2, 4, 5, 9]), "q has a width of 8, but k of 9");
    assert_says(plain.forward(&x, &x, &floats(&[2, 4, 5, 257])), "v has a width of 257; the limit is 256");
    assert_says(plain.forward(&x, &x, &floats(&[2, 4, 5, 0])), "v has a width of 0");
    assert_says(plain.forward(&x, &x.with_dtype(DType::F16), &x), "k is f16; expected f32");
    assert_says(plain.forward(&floats(&[2, 4, 1 << 25, 8]), &x, &x), "the query length is 33554432; the limit is");
    assert_says(plain.forward(&x, &x, &x)?.with_statistics(&floats(&[2, 4, 6])), "statistics has sizes [2, 4, 6]");

    let with = |settings: Attention| settings.forward(&x, &x, &x);
    assert_says(with(Attention::new().bias(&floats(&[5, 4]))), "bias has sizes [5, 4], which do not broadcast");
    assert_says(with(Attention::new().bias(&indices(&[5]))), "bias is i32");
    assert_says(
        with(Attention::new().lengths(None, Some(&indices(&[4])))),
        "key lengths has sizes [4]; expected [2] or",
    );
    assert_says(with(Attention::new().ragged_keys(&indices(&[3]), 1, 5)), "since it is ragged");
    assert_says(with(Attention::new().dropout(&indices(&[2]), &indices(&[]))), "seed has sizes [2]");
    let paged = |longest| Attention::new().paged(Some(&indices(&[2, 3])), Some(&indices(&[2, 3])), longest);
    assert_says(with(paged(16)), "the key length is 16, but key pages lists 3 pages of 5 rows");
    let (many, rows) = (indices(&[1 << 30]), floats(&[1 << 20, 1, 1]));
    let vast = Attention::new().ragged_queries(&many, 1, 1 << 24).ragged_keys(&many, 1, 1);
    assert_says(vast.forward(&rows, &rows, &rows), "[1073741823, 1048576, 16777216, 1] reach past the limit");
    let statistics = floats(&[2, 4, 5]);
    assert_says(paged(15).backward(&x, &x, &x, &x, &x, &statistics), "takes no pages");
    assert_says(plain.backward(&x, &x, &x, &x, &x, &statistics)?.with_bias_gradient(&floats(&[5])), "there is no bias");
    Ok(())
}

/// A GPU cannot report what it finds in a table, so it cuts that to what the tensors have.
#[test]
fn impossible_tables_are_named_on_the_cpu_and_harmless_elsewhere() -> Result<()> {
    let (q, pool, lengths, offsets, pages) =
        (floats(&[1, 4, 2]), floats(&[2, 1, 2, 2]), indices(&[2]), indices(&[3]), indices(&[2, 1]));
    let settings = Attention::new().ragged_queries(&offsets, 1, 3).lengths(None, Some(&lengths));
    let operation = settings.paged(Some(&pages), Some(&pages), 2).forward(&q, &pool, &pool)?;
    let cases = [
        ([2, 3], [0, 2, 4], [0, 1], "the key length of example 1 is 3; expected 0 to 2"),
        ([i32::MIN, 2], [0, 2, 4], [0, 1], "the key length of example 0 is -2147483648"),
        ([2, 2], [0, 4, 4], [0, 1], "the query length of example 0 is 4; expected 0 to 3"),
        ([2, 2], [2, 1, 4], [0, 1], "the query offsets of example 0 are 2 and 1"),
        ([2, 2], [0, 2, i32::MAX], [0, 1], "are 2 and 2147483647; expected them in order from 0 to 4"),
        ([2, 2], [0, 2, 4], [0, 1 << 30], "key page 0 of example 1 is 1073741824, but there are 2 pages"),
    ];
    for device in devices() {
        let (plan, ones) = (device.plan(&operation)?, Tensor::from_slice(device, &pool, &[1.0f32; 8])?);
        for (length_list, offset_list, page_list, words) in cases {
            let table = |desc, values: &[i32]| Tensor::from_slice(device, desc, values);
            let tables = [table(&lengths, &length_list)?, table(&offsets, &offset_list)?, table(&pages, &page_list)?];
            let (queries, mut out) = (Tensor::zeros(device, &q)?, Tensor::zeros(device, operation.output())?);
            let inputs = AttentionInputs::new(queries.view(), ones.view(), ones.view(), 1.0)
                .lengths(None, Some(tables[0].view()))
                .offsets(Some(tables[1].view()), None)
                .pages(Some(tables[2].view()), Some(tables[2].view()));
            match plan.run(&inputs, out.view_mut(), None) {
                outcome if device.kind() == DeviceKind::Cpu => assert_says(outcome, words),
                outcome => outcome?,
            }
            assert!(out.to_vec::<f32>()?.iter().all(|value| [0.0, 1.0].contains(value)));
        }
    }
    Ok(())
}

#[test]
fn no_keys_give_zeros() -> Result<()> {
    let (device, q, none, row) =
        (Device::open("cpu")?, floats(&[1, 1, 1, 2]), floats(&[1, 1, 0, 2]), floats(&[1, 1, 1]));
    let plan = device.plan(&Attention::new().forward(&q, &none, &none)?.with_statistics(&row)?)?;
    let (queries, keys) = (Tensor::zeros(&device, &q)?, Tensor::zeros(&device, &none)?);
    let (mut out, mut statistics) = (Tensor::from_slice(&device, &q, &[7.0f32; 2])?, Tensor::zeros(&device, &row)?);
    let inputs = AttentionInputs::new(queries.view(), keys.view(), keys.view(), 1.0);
    plan.run(&inputs, out.view_mut(), Some(statistics.view_mut()))?;
    assert_eq!((out.to_vec::<f32>()?, statistics.to_vec::<f32>()?), (vec![0.0; 2], vec![f32::NEG_INFINITY]));
    Ok(())
}

#[test]
fn results_follow_the_layout_of_their_inputs() -> Result<()> {
    let heads_inside = |width| floats(&[2, 5, 4, width]).permute(&[0, 2, 1, 3]);
    let (q, v) = (TensorDesc::strided(DType::F32, &[2, 4, 5, 8], &[480, 8, 96, 1])?, floats(&[2, 2, 5, 3]));
    let out = *Attention::new().forward(&q, &q, &v)?.output();
    assert_eq!(out, heads_inside(3)?);
    let backward = Attention::new().backward(&q, &q, &v, &out, &out, &floats(&[2, 4, 5]))?;
    assert_eq!(backward.gradients(), [&heads_inside(8)?, &heads_inside(8)?, &v]);
    Ok(())
}

#[test]
fn workspace_grows_no_faster_than_the_length() -> Result<()> {
    for device in devices() {
        let workspaces = |length| {
            let (x, causal) = (floats(&[1, 16, length, 128]), Attention::new().causal(Diagonal::TopLeft));
            let backward = causal.backward(&x, &x, &x, &x, &x, &floats(&[1, 16, length]))?;
            Result::<_>::Ok([
                device.plan(&causal.forward(&x, &x, &x)?)?.workspace_size(),
                device.plan(&backward)?.workspace_size(),
            ])
        };
        let (short, long) = (workspaces(4096)?, workspaces(40_960)?);
        println!("{}: {short:?} and {long:?}", device.name());
        assert!(long[0] <= 11 * short[0] && long[1] <= 11 * short[1], "{short:?} grew to {long:?}");
    }
    Ok(())
}

/// The engines are held to the reference's mask, so its quality is theirs.
#[test]
fn dropout_keeps_its_share_with_no_pattern() {
    const SIDE: usize = 128;
    let mask = |seed, offset| {
        let (bounds, dropout) = ([None; 2], Some((0.5, seed, offset)));
        let attention = reference::Attention {
            scale: 0.0,
            bias: None,
            lengths: vec![[SIDE; 2]],
            is_bottom_right: false,
            bounds,
            dropout,
        };
        let identity = Array::from_fn(&[1, 2, SIDE, SIDE], |index| f64::from(index[2] == index[3]));
        attention.forward([&identity; 3]).out.map(|weight| if weight > 0.0 { 1.0 } else { -1.0 }).values
    };
    let first = mask(7, 0);
    let shifted = [1, SIDE, SIDE + 1, SIDE * SIDE].map(|by| first[by..].to_vec());
    for other in [vec![1.0; first.len()], mask(8, 0), mask(7, 1)].into_iter().chain(shifted) {
        let agreement: f64 = first.iter().zip(&other).map(|(a, b)| a * b).sum();
        assert!(agreement.abs() < 4.0 * (other.len() as f64).sqrt(), "{agreement}");
    }
}
