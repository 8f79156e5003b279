//! Whatever numbers a caller puts into descriptors, queries answer or refuse them, and never fail inside.

use crate::backend::*;
use crate::client::*;
use crate::graph::{STORED_GRADIENTS, STORED_LAYER};

/// Whether the call succeeded.
#[track_caller]
fn took(status: i32) -> bool {
    assert!([0, BAD_PARAM, NOT_SUPPORTED].contains(&status), "status {status}: {}", last_error());
    status == 0
}

/// Whether each call succeeded, stopping at the first that did not.
macro_rules! all {
    ($($name:ident $arguments:tt),+ $(,)?) => { $(took(raw!($name $arguments -> i32)))&&+ };
}

#[test]
fn fuzz_c_descriptors() {
    let (handle, conv, pool) = (open("cpu"), convolution(0, 1), pooling(0, 1));
    let (x, y, w) = (tensor(&[1, 1]), tensor(&[1, 1]), filter([1; 4]));
    testkit::fuzz("C descriptors", 3000, |random| {
        let mut eight = |least, most| [(); 8].map(|()| random.wild(least..=most, 0.03) as i32);
        let (mut sizes, strides, mut window, pad) = (eight(1, 9), eight(0, 90), eight(1, 3), eight(0, 1));
        let (step, dilation, [axes, ..], [groups, ..]) = (eight(1, 2), eight(1, 2), eight(3, 5), eight(1, 2));
        let ([kind, mode, algorithm, ..], [format, flip, ..]) = (eight(0, 2), eight(0, 1));
        (sizes[1], window[0]) = (window[1].wrapping_mul(groups), window[0].wrapping_mul(groups));
        let (spatial, mut output, mut bytes) = (axes.wrapping_sub(2), [0i32; 8], 0usize);
        let has_input =
            all!(SetTensorNdDescriptor(x, kind, axes, &sizes, &strides), GetTensorSizeInBytes(x, &raw mut bytes),);
        let pools = all!(
            SetPoolingNdDescriptor(pool, mode, flip, spatial, &window, &pad, &step),
            GetPoolingNdForwardOutputDim(pool, x, axes, &raw mut output),
        );
        let convolves = all!(
            SetFilterNdDescriptor(w, kind, format, axes, &window),
            SetConvolutionNdDescriptor(conv, spatial, &pad, &step, &dilation, flip, kind),
            SetConvolutionGroupCount(conv, groups),
            GetConvolutionNdForwardOutputDim(conv, x, w, axes, &raw mut output),
            SetTensorNdDescriptorEx(y, format, kind, axes, &output),
            GetConvolutionForwardWorkspaceSize(handle, x, w, conv, y, algorithm, &raw mut bytes),
            GetConvolutionBackwardFilterWorkspaceSize(handle, x, y, conv, w, algorithm, &raw mut bytes),
            GetConvolutionBackwardDataWorkspaceSize(handle, w, y, conv, x, algorithm, &raw mut bytes),
        );
        has_input && (pools || convolves)
    });
}

/// Gives a plan of `graph` or none, and destroys the rest.
fn first_plan(graph: Opaque) -> Option<Opaque> {
    let list = heuristics(graph, 0);
    let configurations = read_links(list, 202, CONFIG);
    let plan = configurations.first().map(|&first| Open::new(PLAN).links(&[(401, first)]).0);
    configurations.into_iter().chain([list]).for_each(|descriptor| call!(BackendDestroyDescriptor(descriptor)));
    plan
}

/// Any attribute, type and count on any descriptor, among some that make up a real graph.
#[test]
fn fuzz_backend_calls() {
    const FIRST_ATTRIBUTES: [usize; 16] =
        [0, 100, 200, 300, 400, 700, 750, 800, 900, 1000, 1300, 1520, 1610, 2310, 2800, 3000];
    let handle = open("cpu");
    let (graph, image) = (residual_layer(handle), floats(b'x', &[1, 1, 4, 4]));
    let (plan, conv) =
        (first_plan(graph).unwrap(), convolve(image, floats(b'w', &[1, 1, 3, 3]), floats(b'y', &[1, 1, 4, 4])));
    call!(BackendFinalize(plan));
    testkit::fuzz("backend calls", 3000, |random| {
        let mut own = NULL;
        if !took(raw!(BackendCreateDescriptor(random.wild(0..=51, 0.02) as i32, &raw mut own) -> i32)) {
            return false;
        }
        let empty = pack(&[], NULL);
        let pool = [NULL, own, graph, image, plan, conv, empty];
        for _ in 0..200 {
            let (attribute, kind) =
                ((random.pick(&FIRST_ATTRIBUTES) + random.size(0..=14)) as i32, random.size(0..=33) as i32);
            let element_type = random.pick(&[kind, 1, INT64, DESCRIPTOR]);
            let count = random.pick(&[1i64, 1, 1, 0, 2, 4, -1]);
            let mut elements = [(); 4].map(|()| match element_type {
                HANDLE_TYPE => random.pick(&[NULL, handle]),
                POINTER => random.pick(&[NULL, FIRST_ATTRIBUTES.as_ptr().addr()]),
                DESCRIPTOR => random.pick(&pool),
                _ => random.wild(0..=4, 0.1),
            });
            took(raw!(BackendSetAttribute(own, attribute, element_type, count, &elements) -> i32));
            // Reading a descriptor fills one, so only this case's own may be the target.
            elements = [own; 4];
            let source = random.pick(&pool);
            took(raw!(BackendGetAttribute(source, attribute, element_type, count, NULL, &raw mut elements) -> i32));
        }
        let is_complete = took(raw!(BackendFinalize(own) -> i32));
        assert!(!took(
            raw!(BackendExecute(handle, random.pick(&pool), random.pick(&[NULL, graph, plan, empty])) -> i32)
        ));
        [own, empty].into_iter().for_each(|descriptor| call!(BackendDestroyDescriptor(descriptor)));
        is_complete
    });
}

/// Most damage changes a size, a stride, an id or a mode, so this is the matcher's fuzzer too.
#[test]
fn fuzz_stored_plans() {
    let handle = open("cpu");
    testkit::fuzz("stored plans", 3000, |random| {
        let text = random.pick(&[STORED_LAYER, STORED_GRADIENTS]);
        let text = match random.chance(0.5) {
            true => random.damaged(text),
            // A tensor is written out wherever it is used, so the same change is made in each place.
            false => {
                let text = std::str::from_utf8(text).unwrap();
                let lists =
                    Vec::from_iter(text.split('[').filter_map(|rest| rest.split_once(']')).map(|(list, _)| list));
                let old = random.pick(&lists);
                let new = old.split(',').map(|number| match random.chance(0.4) {
                    true => (random.wild(0..=24, 0.2) as i64).to_string(),
                    false => number.into(),
                });
                let (new, other) = (Vec::from_iter(new).join(","), random.pick(&lists));
                text.replace(&format!("[{old}]"), &format!("[{}]", random.pick(&[&new, &new, other]))).into_bytes()
            }
        };
        let plan = stored(handle, &text).0;
        let is_taken = took(raw!(BackendFinalize(plan) -> i32));
        call!(BackendDestroyDescriptor(plan));
        is_taken
    });
}

#[test]
fn fuzz_c_sequences() {
    let (handle, rnn, ctc) =
        (open("cpu"), ask!(CreateRNNDescriptor() -> Opaque), ask!(CreateCTCLossDescriptor() -> Opaque));
    let ([x, y], part) = ([(); 2].map(|()| ask!(CreateRNNDataDescriptor() -> Opaque)), tensor(&[1, 1]));
    testkit::fuzz("C sequences", 1500, |random| {
        let mut four = |least, most| [(); 4].map(|()| random.wild(least..=most, 0.03) as i32);
        let ([inputs, hidden, layers, steps], [algorithm, cell, bias, id]) = (four(1, 5), four(0, 3));
        let ([both, mode, layer, projects], [kind, layout, ..], [batch, ..]) = (four(0, 1), four(0, 2), four(1, 4));
        let (mut lengths, counts, labels) = (four(0, 2), four(0, 1), four(1, 2));
        // The arrays are as long as the call says.
        let (batch, outputs) = (batch.min(4), if cell == 2 { hidden.wrapping_sub(projects) } else { hidden });
        lengths.sort_by(|a, b| b.cmp(a));
        let (mut size, mut work, mut kept, mut address) = (0usize, 0usize, 0usize, NULL);
        let recurs = all!(
            SetRNNDescriptor_v8(
                rnn, algorithm, cell, bias, both, 0, kind, kind, 0, inputs, hidden, outputs, layers, NULL, 1
            ),
            GetRNNWeightSpaceSize(handle, rnn, &raw mut size),
            SetRNNDataDescriptor(x, kind, layout, steps, batch, inputs, &lengths, NULL),
            SetRNNDataDescriptor(
                y,
                kind,
                layout,
                steps,
                batch,
                outputs.wrapping_mul(both.wrapping_add(1)),
                &lengths,
                NULL
            ),
            GetRNNTempSpaceSizes(handle, rnn, mode, x, &raw mut work, &raw mut kept),
        );
        all!(GetRNNWeightParams(handle, rnn, layer, size, 64usize, id, part, &raw mut address, NULL, NULL));
        let mut memory = [(); 5].map(|()| vec![0f64; 1 << 13]);
        let [a, b, w, ws, rs] = memory.each_mut().map(|block| block.as_mut_ptr());
        let is_small = [inputs, hidden, outputs, steps].iter().all(|size| (0..=5).contains(size));
        if recurs && is_small && size.max(work).max(kept) <= 1 << 16 {
            call!(RNNForward(
                handle, rnn, mode, NULL, x, a, y, b, NULL, NULL, NULL, NULL, NULL, NULL, size, w, work, ws, kept, rs
            ));
        }
        let spells = all!(
            SetCTCLossDescriptor_v9(ctc, kind, mode, both, layers),
            SetTensorNdDescriptorEx(part, NCHW, kind, 3, &[steps, batch, hidden]),
            GetCTCLossWorkspaceSize_v8(handle, both, ctc, part, part, &raw mut work),
            GetCTCLossWorkspaceSize(handle, part, part, &labels, &counts, &lengths, both, ctc, &raw mut work),
        );
        if spells && is_small && counts.iter().all(|&count| count <= 1) {
            all!(CTCLoss(handle, part, a, &labels, &counts, &lengths, b, part, w, both, ctc, ws, 1usize << 16));
            all!(CTCLoss_v8(handle, both, ctc, part, a, &labels, &counts, &lengths, b, part, w, 1usize << 16, ws));
        }
        recurs || spells
    });
}
