//! Recurrent networks and the CTC loss, called as PyTorch and JAX call them.

use kernite::op::{RnnCell, RnnDirection};
use testkit::Array;
use testkit::reference::{self, Rnn, Sequences};

use crate::client::*;

const LSTM: i32 = 2;
const GRU: i32 = 3;
const DOUBLE_BIAS: i32 = 2;
const PACKED: i32 = 1;
const BATCH_MAJOR: i32 = 2;
const TRAINING: i32 = 1;

/// Two layers, both ways, of 4 units on 3 inputs.
fn network(cell: i32, outputs: i32, dropout: Opaque) -> Opaque {
    let desc = ask!(CreateRNNDescriptor() -> Opaque);
    call!(SetRNNDescriptor_v8(
        desc,
        3,
        cell,
        DOUBLE_BIAS,
        1,
        0,
        FLOAT,
        FLOAT,
        FMA_MATH,
        3,
        4,
        outputs,
        2,
        dropout,
        1u32
    ));
    desc
}

/// Of 3 steps at most, padded with 9.
fn sequences(layout: i32, lengths: &[i32], features: i32) -> Opaque {
    let desc = ask!(CreateRNNDataDescriptor() -> Opaque);
    call!(SetRNNDataDescriptor(desc, FLOAT, layout, 3, lengths.len() as i32, features, lengths.as_ptr(), &9f32));
    desc
}

/// The bytes of the workspace and of the reserve space.
fn spaces(handle: Opaque, rnn: Opaque, x: Opaque) -> (usize, usize) {
    let mut workspace = 0usize;
    let reserve = ask!(GetRNNTempSpaceSizes(handle, rnn, TRAINING, x, &raw mut workspace) -> usize);
    (workspace, reserve)
}

fn array(seed: u64, sizes: &[usize]) -> Array {
    Array {
        sizes: sizes.into(),
        values: values(seed, sizes.iter().product()).iter().map(|&it| f64::from(it) / 4.0).collect(),
    }
}

fn floats(array: &Array) -> Vec<f32> {
    array.values.iter().map(|&value| value as f32).collect()
}

/// `[3, 2, ..]` in one of the layouts.
fn laid_out(padded: &Array, layout: i32, lengths: [i32; 2], padding: f32) -> Vec<f32> {
    let (values, width) = (floats(padded), padded.values.len() / 6);
    let rows = if layout == BATCH_MAJOR { [0, 2, 4, 1, 3, 5] } else { [0, 1, 2, 3, 4, 5] };
    let each = rows.map(|row| match row as i32 / 2 < lengths[row % 2] {
        true => values[row * width..][..width].to_vec(),
        false => vec![padding; if layout == PACKED { 0 } else { width }],
    });
    each.concat()
}

#[test]
fn a_projected_lstm_trains_in_every_layout() {
    let (direction, biases) = (RnnDirection::Both, [true; 2]);
    let model = Rnn { cell: RnnCell::Lstm, inputs: 3, hidden: 4, projection: Some(2), layers: 2, direction, biases };
    let ends = |seed, sizes: &[usize]| Sequences {
        values: array(seed, sizes),
        states: [array(seed + 1, &[4, 2, 2]), array(seed + 2, &[4, 2, 4])],
    };
    let (inputs, gradients) = (ends(1, &[3, 2, 3]), ends(4, &[3, 2, 2, 2]));
    let (handle, rnn, h, c) = (open("cpu"), network(LSTM, 2, NULL), tensor(&[4, 2, 2, 1, 1]), tensor(&[4, 2, 4, 1, 1]));
    let size = ask!(GetRNNWeightSpaceSize(handle, rnn) -> usize);
    let weights = array(7, &[size / 4]);
    for (layout, lengths) in [(PACKED, [3, 3]), (PACKED, [3, 1]), (0, [1, 3]), (BATCH_MAJOR, [2, 0])] {
        let unrolled = model.forward(&inputs, &weights, &lengths.map(|it| it as usize), None);
        let (expected, expected_weights) = unrolled.backward(&gradients);
        let (xd, yd) = (sequences(layout, &lengths, 3), sequences(layout, &lengths, 4));
        // JAX sizes them for full lengths.
        let (work, kept) = spaces(handle, rnn, sequences(layout, &[3, 3], 3));
        let (mut workspace, mut reserve) = (vec![0u8; work], vec![f32::NAN; kept / 4]);
        let (ws, rs, w) = (workspace.as_mut_ptr(), reserve.as_mut_ptr(), floats(&weights));
        let [x, dy] = [&inputs, &gradients].map(|end| laid_out(&end.values, layout, lengths, f32::NAN));
        let [[hx, cx], [dhy, dcy]] = [&inputs, &gradients].map(|end| end.states.each_ref().map(floats));
        let [x_at, dy_at, hx_at, cx_at, dhy, dcy, w] = [&x, &dy, &hx, &cx, &dhy, &dcy, &w].map(|it| it.as_ptr());

        for mode in [0, TRAINING] {
            let mut got = [&dy, &hx, &cx].map(|like| vec![f32::NAN; like.len()]);
            let [y, hy, cy] = got.each_mut().map(|it| it.as_mut_ptr());
            call!(RNNForward(
                handle, rnn, mode, NULL, xd, x_at, yd, y, h, hx_at, hy, c, cx_at, cy, size, w, work, ws, kept, rs
            ));
            assert_near(&got[0], &laid_out(&unrolled.outputs.values, layout, lengths, 9.0));
            (0..2).for_each(|which| assert_near(&got[1 + which], &floats(&unrolled.outputs.states[which])));
        }

        let mut got = [&x, &hx, &cx].map(|like| vec![f32::NAN; like.len()]);
        let [dx, dhx, dcx] = got.each_mut().map(|it| it.as_mut_ptr());
        #[rustfmt::skip]
        call!(RNNBackwardData_v8(
            handle, rnn, NULL, yd, NULL, dy_at, xd, dx, h, hx_at, dhy, dhx, c, cx_at, dcy, dcx,
            size, w, work, ws, kept, rs
        ));
        assert_near(&got[0], &laid_out(&expected.values, layout, lengths, 0.0));
        (0..2).for_each(|which| assert_near(&got[1 + which], &floats(&expected.states[which])));

        let (mut dw, mut fresh) = (vec![1.0f32; size / 4], vec![0xffu8; work]);
        let (dw_at, ws) = (dw.as_mut_ptr(), fresh.as_mut_ptr());
        call!(RNNBackwardWeights_v8(
            handle, rnn, 0, NULL, xd, x_at, h, hx_at, yd, NULL, size, dw_at, work, ws, kept, rs
        ));
        assert_near(&dw, &floats(&expected_weights.map(|value| value + 1.0)));
    }
}

#[test]
fn dropout_advances_in_the_callers_states() {
    on_each_device(|handle| {
        let (dropout, mut states) = (ask!(CreateDropoutDescriptor() -> Opaque), [0u8; 32]);
        call!(SetDropoutDescriptor(dropout, handle, 0.5f32, &raw mut states, 32usize, 7u64));
        let (xd, yd, x) = (sequences(PACKED, &[3, 2], 3), sequences(PACKED, &[3, 2], 8), values(1, 15));
        let run = |states: *mut [u8; 32], mode: i32| {
            call!(RestoreDropoutDescriptor(dropout, handle, 0.5f32, states, 32usize, 7u64));
            let rnn = network(GRU, 4, dropout);
            let (size, (work, kept)) = (ask!(GetRNNWeightSpaceSize(handle, rnn) -> usize), spaces(handle, rnn, xd));
            let (weights, mut y, mut workspace, mut reserve) =
                (values(2, size / 4), [0f32; 40], vec![0u8; work], vec![0f32; kept / 4]);
            let (x, w, ws, rs) = (x.as_ptr(), weights.as_ptr(), workspace.as_mut_ptr(), reserve.as_mut_ptr());
            #[rustfmt::skip]
            call!(RNNForward(
                handle, rnn, mode, NULL, xd, x, yd, &raw mut y, NULL, NULL, NULL, NULL, NULL, NULL,
                size, w, work, ws, kept, rs
            ));
            y
        };
        let mut again = [0; 32];
        call!(SetDropoutDescriptor(dropout, handle, 0.5f32, &raw mut again, 32usize, 7u64));
        let (first, second) = (run(&raw mut states, TRAINING), run(&raw mut states, TRAINING));
        assert!(first != second && first == run(&raw mut again, TRAINING));
        assert_eq!(run(&raw mut states, 0), run(&raw mut again, 0));
    });
}

#[test]
fn the_weights_have_no_gaps_and_need_not_be_memory() {
    let (handle, rnn, desc, base) = (open("cpu"), network(LSTM, 2, NULL), tensor(&[1, 1]), 64usize);
    let (size, mut end) = (ask!(GetRNNWeightSpaceSize(handle, rnn) -> usize), base);
    for (is_bias, ids) in [(false, 9), (true, 8)] {
        for (layer, id) in (0..4).flat_map(|layer| (0..ids).map(move |id| (layer, id))) {
            let (mut address, none) = (0usize, std::ptr::null_mut::<usize>());
            let [(md, m), (bd, b)] =
                [!is_bias, is_bias].map(|it| if it { (desc, &raw mut address) } else { (NULL, none) });
            call!(GetRNNWeightParams(handle, rnn, layer, size, base, id, md, m, bd, b));
            assert_eq!(address, end, "layer {layer}, id {id}");
            end += ask!(GetTensorSizeInBytes(desc) -> usize);
        }
    }
    assert_eq!(end, base + size);
    let (mut kind, mut rank, mut sizes, mut strides) = (0, 0, [0; 3], [0; 3]);
    assert_eq!(ask!(GetRNNWeightParams(handle, rnn, 2, size, base, 8, desc, NULL, NULL) -> usize), NULL);
    call!(GetTensorNdDescriptor(desc, 3, &raw mut kind, &raw mut rank, &raw mut sizes, &raw mut strides));
    assert_eq!((rank, sizes), (3, [1, 2, 4]));
    refuse!(BAD_PARAM, "pseudoLayer is 4", GetRNNWeightParams(handle, rnn, 4, size, base, 0, NULL, NULL, NULL, NULL));
}

#[test]
fn descriptors_give_back_what_they_were_set_to() {
    let (rnn, mut got, mut dropout, mut flags) = (network(LSTM, 2, NULL), [-1i32; 12], 1usize, 0u32);
    let [a, b, c, d, e, f, g, h, i, j, k, l] = got.each_mut();
    call!(GetRNNDescriptor_v8(rnn, a, b, c, d, e, f, g, h, i, j, k, l, &raw mut dropout, &raw mut flags));
    assert_eq!((got, dropout, flags), ([3, LSTM, DOUBLE_BIAS, 1, 0, FLOAT, FLOAT, FMA_MATH, 3, 4, 2, 2], NULL, 1));
    let (mut got, mut lengths) = ([-1i32; 5], [0; 2]);
    let [a, b, c, d, e] = got.each_mut();
    let padding =
        ask!(GetRNNDataDescriptor(sequences(BATCH_MAJOR, &[1, 2], 7), a, b, c, d, e, 2, &raw mut lengths) -> f32);
    assert_eq!((got, lengths, padding), ([FLOAT, BATCH_MAJOR, 3, 2, 7], [1, 2], 9.0));
    let (ctc, mut got) = (ask!(CreateCTCLossDescriptor() -> Opaque), [-1i32; 4]);
    call!(SetCTCLossDescriptor_v9(ctc, FLOAT, 1, 1, 255));
    let [a, b, c, d] = got.each_mut();
    call!(GetCTCLossDescriptor_v9(ctc, a, b, c, d));
    assert_eq!(got, [FLOAT, 1, 1, 255]);
}

#[test]
fn impossible_networks_and_batches_are_named() {
    let (handle, rnn, data, mut size) = (open("cpu"), network(GRU, 4, NULL), sequences(0, &[3], 5), 0usize);
    refuse!(BAD_PARAM, "seqLengthArray[1] is 4", SetRNNDataDescriptor(data, FLOAT, 0, 3, 2, 3, &[3, 4], NULL));
    refuse!(BAD_PARAM, "must not rise", SetRNNDataDescriptor(data, FLOAT, PACKED, 3, 2, 3, &[2, 3], NULL));
    refuse!(BAD_PARAM, "expected [steps, batch, 3]", GetRNNTempSpaceSizes(handle, rnn, 0, data, &raw mut size, NULL));
    refuse!(BAD_PARAM, "only an LSTM", SetRNNDescriptor_v8(rnn, 0, GRU, 2, 0, 0, FLOAT, FLOAT, 0, 3, 4, 2, 1, NULL, 0));
    refuse!(
        NOT_SUPPORTED,
        "SKIP_INPUT",
        SetRNNDescriptor_v8(rnn, 0, GRU, 2, 0, 1, FLOAT, FLOAT, 0, 4, 4, 4, 1, NULL, 0)
    );
    refuse!(NOT_SUPPORTED, "clip", RNNSetClip_v9(rnn, 1, -1.0f64, 1.0f64));
    refuse!(
        BAD_PARAM,
        "has not been set",
        GetRNNWeightSpaceSize(handle, ask!(CreateRNNDescriptor() -> Opaque), &raw mut size)
    );
    let (xd, yd, mut memory) = (sequences(0, &[3], 3), sequences(0, &[3], 8), vec![0f32; 1000]);
    let (at, all) = (memory.as_mut_ptr(), 4000usize);
    for (words, yd, size) in
        [("reserve space has 16 bytes", yd, all), ("weight space has 8", yd, 8), ("vectors of 3", xd, all)]
    {
        #[rustfmt::skip]
        refuse!(BAD_PARAM, words, RNNForward(
            handle, rnn, TRAINING, NULL, xd, at, yd, at, NULL, NULL, NULL, NULL, NULL, NULL,
            size, at, all, at, 16usize, at
        ));
    }
}

#[test]
fn ctc_takes_labels_from_either_side_and_zeroes_what_no_path_spells() {
    let (logits, lengths, counts, labels) = (array(3, &[4, 3, 5]), [4, 2, 3], [2, 2, 0], [1, 4, 2, 2]);
    let (losses, gradients) = reference::ctc(&logits, &[4, 2, 3], &[vec![1, 4], vec![2, 2], vec![]], 0);
    let losses = floats(&losses.map(|loss| if loss.is_finite() { loss } else { 0.0 }));
    let probabilities = logits.map(f64::exp).zip(&logits.map(f64::exp).sum(&[4, 3, 1]), |each, all| each / all);
    on_each_device(|handle| {
        let (ctc, desc) = (ask!(CreateCTCLossDescriptor() -> Opaque), tensor(&[4, 3, 5]));
        for (softmax, input, is_on_host) in [(1, &logits, true), (1, &logits, false), (0, &probabilities, true)] {
            call!(SetCTCLossDescriptor_v9(ctc, FLOAT, softmax, 1, 255));
            let size = match is_on_host {
                true => ask!(GetCTCLossWorkspaceSize(handle, desc, desc, &labels, &counts, &lengths, 0, ctc) -> usize),
                false => ask!(GetCTCLossWorkspaceSize_v8(handle, 0, ctc, desc, desc) -> usize),
            };
            let (input, mut workspace, mut costs, mut gradient) =
                (floats(input), vec![0u8; size], [f32::NAN; 3], [f32::NAN; 60]);
            let (x, ws, c, g) = (input.as_ptr(), workspace.as_mut_ptr(), &raw mut costs, &raw mut gradient);
            if is_on_host {
                let wrong = [1, 5, 2, 2];
                refuse!(
                    BAD_PARAM,
                    "labels[1] is 5",
                    CTCLoss(handle, desc, x, &wrong, &counts, &lengths, c, desc, g, 0, ctc, ws, size)
                );
                call!(CTCLoss(handle, desc, x, &labels, &counts, &lengths, c, desc, g, 0, ctc, ws, size));
            } else {
                call!(CTCLoss_v8(handle, 0, ctc, desc, x, &labels, &counts, &lengths, c, desc, g, size, ws));
            }
            assert_near(&costs, &losses);
            assert_near(&gradient, &floats(&gradients));
        }
    });
}
