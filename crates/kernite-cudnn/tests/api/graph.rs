//! The graph API's protocol and refusals. `tests/frontend` checks the results of each kind of graph.

use crate::backend::*;
use crate::client::*;

pub const STORED_LAYER: &[u8] = include_bytes!("../stored/plan-v1/layer.json");
/// Causal, with one head of three rows and eight columns in f32. The ids are the letters of `attend`.
pub const STORED_GRADIENTS: &[u8] = include_bytes!("../stored/plan-v1/attention-backward.json");

/// Runs a plan of `residual_layer`, with its residual apart from the output and then in it.
fn check_layer(handle: Opaque, plan: Opaque, seed: u64) {
    let (mut x, mut w, mut z, mut y) = (values(seed, 16), values(2, 18), values(3, 32), vec![f32::NAN; 32]);
    let right = Vec::from_iter((0..32usize).map(|i| {
        let taps = (0..9usize).map(|t| (t, (i / 4 % 4 + t / 3).wrapping_sub(1), (i % 4 + t % 3).wrapping_sub(1)));
        let terms = taps.filter(|&(_, h, v)| h < 4 && v < 4).map(|(t, h, v)| x[h * 4 + v] * w[i / 16 * 9 + t]);
        (terms.sum::<f32>() + z[i]).max(0.0)
    }));
    let [x, w, residual] = [&mut x, &mut w, &mut z].map(|each| address(each));
    execute(handle, plan, &[(b'x', x), (b'w', w), (b'z', residual), (b'y', address(&mut y)), (b'?', NULL)]);
    execute(handle, plan, &[(b'x', x), (b'w', w), (b'z', residual), (b'y', residual)]);
    assert_near(&y, &right);
    assert_near(&z, &right);
}

#[test]
fn every_mode_lists_engines_whose_plans_outlive_their_makings() {
    on_each_device(|handle| {
        let graph = residual_layer(handle);
        let lists = [0, 1, 2, 3].map(|mode| configurations(graph, mode));
        call!(BackendDestroyDescriptor(graph));
        assert!(lists.iter().all(|list| (1..=5).contains(&list.len())));
        for &configuration in &lists[2] {
            let (plan, needed) = (plan(configuration), read::<i64>(configuration, 303, INT64)[0] as usize);
            call!(BackendDestroyDescriptor(configuration));
            assert_eq!(
                [workspace_size(plan), ask!(GetExecutionPlanWorkspaceSize(handle, plan, NULL) -> usize)],
                [needed; 2]
            );
            check_layer(handle, plan, 1);
        }
    });
}

#[test]
fn threads_share_a_plan_whose_own_handle_is_gone() {
    let first = open("cpu");
    let plan = plan(configurations(residual_layer(first), 0)[0]);
    call!(Destroy(first));
    let work = |seed| {
        let handle = open("cpu");
        (0..50).for_each(|_| check_layer(handle, plan, seed));
    };
    std::thread::scope(|scope| (0..4).for_each(|seed| _ = scope.spawn(move || work(seed))));
}

#[test]
fn a_stored_plan_gives_its_text_again_and_runs() {
    let handle = open("cpu");
    let text = read::<u8>(plan(configurations(residual_layer(handle), 0)[0]), 405, CHAR);
    let copy = stored(handle, &[&text[..], &[0]].concat()).done();
    assert_eq!(read::<u8>(copy, 405, CHAR), text);
    check_layer(handle, copy, 1);
}

#[test]
fn plans_of_version_1_still_run() {
    on_each_device(|handle| {
        check_layer(handle, stored(handle, STORED_LAYER).done(), 1);
        // All scores are 0, so row i gives each of its i + 1 keys the same share.
        let mut statistics = [1f32, 2.0, 3.0].map(f32::ln);
        let ([mut zeros, mut dq, mut dk, mut dv], mut ones) =
            ([[0f32; 24], [9.0; 24], [9.0; 24], [9.0; 24]], [1f32; 24]);
        let [zeros, ones] = [address(&mut zeros), address(&mut ones)];
        let attend =
            [(b'q', zeros), (b'k', zeros), (b'v', ones), (b'o', ones), (b'd', ones), (b's', address(&mut statistics))];
        let gradients = [(b'Q', address(&mut dq)), (b'K', address(&mut dk)), (b'V', address(&mut dv))];
        let (mut one, mut hidden) = ([1f32], [f32::NEG_INFINITY]);
        let numbers = [(b'1', address(&mut one)), (b'-', address(&mut hidden))];
        execute(handle, stored(handle, STORED_GRADIENTS).done(), &[&attend[..], &gradients, &numbers].concat());
        assert_near(&[dq[23], dk[0], dv[0], dv[8], dv[23]], &[0.0, 0.0, 11.0 / 6.0, 5.0 / 6.0, 1.0 / 3.0]);
    });
}

#[test]
fn other_stored_plans_are_refused() {
    let (handle, layer) = (open("cpu"), std::str::from_utf8(STORED_LAYER).unwrap());
    let nvidia = br#"{"cudnnVersion":91900,"engine":{"engineId":8,"knobChoices":{},"smVersion":900}}"#;
    for text in [&nvidia[..], b"", b"\xff\xfe", &STORED_LAYER[..100], &[b'['; 10_000]] {
        refuse!(BAD_PARAM, "is not Kernite's", BackendFinalize(stored(handle, text).0));
    }
    let changed = |old, new| stored(handle, layer.replacen(old, new, 1).as_bytes()).0;
    refuse!(NOT_SUPPORTED, "of version 2", BackendFinalize(changed("plan\":1", "plan\":2")));
    refuse!(NOT_SUPPORTED, "index is 5", BackendFinalize(changed("engine\":0", "engine\":5")));
    refuse!(
        NOT_SUPPORTED,
        "has 0 bytes of workspace",
        BackendFinalize(changed("workspace\":1000000", "workspace\":0"))
    );
    refuse!(BAD_PARAM, "is damaged", BackendFinalize(changed("graph", "grape")));
    refuse!(BAD_PARAM, "needs EXECUTION_PLAN_HANDLE", BackendFinalize(stored(NULL, STORED_LAYER).0));
}

#[test]
fn a_graph_that_is_not_taken_has_an_empty_list_and_a_reason() {
    let (handle, sizes) = (open("cpu"), [1, 1, 4, 4]);
    let relu = |x, y| pointwise(RELU_FORWARD, x, None, y);
    let (x, w, y) = (floats(b'x', &sizes), floats(b'w', &[1, 1, 3, 3]), floats(b'y', &sizes));
    let cases = [
        (graph(NULL, &[relu(x, y)]), "no handle"),
        (graph(handle, &[relu(x, y)]).set(803, 2, &[true]), "dynamic"),
        (graph(handle, &[relu(described(b'x', 3, &sizes).done(), y)]), "data type of tensor 120"),
        (graph(handle, &[relu(floats(b'X', &sizes), y)]), "no pointwise operation writes tensor 88"),
        (graph(handle, &[relu(x, floats(b'Y', &sizes))]), "outputs are virtual"),
        (graph(handle, &[pointwise(ADD, x, None, y)]), "BDESC has not been set"),
        (graph(handle, &[convolve(x, w, floats(b'y', &[1, 1, 5, 5]))]), "[1, 1, 5, 5]"),
        (graph(handle, &[Open::new(29).done()]), "type 29"),
    ];
    for (graph, words) in cases {
        let graph = graph.done();
        assert_eq!((configurations(graph, 0), read::<i64>(graph, 802, INT64)), (vec![], vec![0]));
        let message = last_error();
        assert!(message.contains("no engine for this graph") && message.contains(words), "{message}");
        refuse!(NOT_SUPPORTED, words, BackendFinalize(Open::new(ENGINE).links(&[(1300, graph)]).ints(1301, &[0]).0));
    }
    let (a, b) = (floats(b'A', &sizes), floats(b'B', &sizes));
    refuse!(BAD_PARAM, "cycle", BackendFinalize(graph(handle, &[relu(a, b), relu(b, a)]).0));
    refuse!(BAD_PARAM, "written twice", BackendFinalize(graph(handle, &[relu(x, y), relu(x, y)]).0));
    refuse!(BAD_PARAM, "have the id 120", BackendFinalize(graph(handle, &[relu(x, floats(b'x', &[2]))]).0));
}

#[test]
fn descriptors_that_are_null_open_or_of_another_kind_are_refused() {
    let (handle, done, unfinished, classic) =
        (open("cpu"), floats(b'x', &[2]), described(b'x', FLOAT, &[2]).0, tensor(&[1, 1]));
    let (operation, mut count) = (Open::new(13).0, 7i64);
    let links = [(NULL, "is null"), (unfinished, "not been finalised"), (classic, "not a backend descriptor")];
    for (link, words) in links {
        refuse!(BAD_PARAM, words, BackendSetAttribute(operation, 751, DESCRIPTOR, 1i64, &link));
        refuse!(BAD_PARAM, words, BackendGetAttribute(link, 902, INT64, 0i64, &raw mut count, NULL));
        refuse!(BAD_PARAM, words, BackendExecute(handle, link, NULL));
    }
    refuse!(BAD_PARAM, "expected PointwiseSettings", BackendSetAttribute(operation, 750, DESCRIPTOR, 1i64, &done));
    refuse!(BAD_PARAM, "no attribute of a Pointwise", BackendSetAttribute(operation, 902, INT64, 1i64, &count));
    refuse!(BAD_PARAM, "expected 3", BackendSetAttribute(unfinished, 902, DESCRIPTOR, 1i64, &done));
    refuse!(BAD_PARAM, "9 elements", BackendSetAttribute(unfinished, 902, INT64, 9i64, &[1i64; 9]));
    refuse!(BAD_PARAM, "are null", BackendSetAttribute(unfinished, 902, INT64, 1i64, NULL));
    refuse!(BAD_PARAM, "is finalised", BackendSetAttribute(done, 902, INT64, 1i64, &count));
    refuse!(BAD_PARAM, "PW_DESCRIPTOR has not been set", BackendFinalize(operation));
    refuse!(BAD_PARAM, "the plan is a Tensor", BackendExecute(handle, done, NULL));
    refuse!(NOT_SUPPORTED, "device properties", BackendCreateDescriptor(38, &raw mut count));
    let list = heuristics(residual_layer(handle), 0);
    refuse!(BAD_PARAM, "expected EngineConfig", BackendGetAttribute(list, 202, DESCRIPTOR, 1i64, NULL, &unfinished));
    call!(BackendDestroyDescriptor(NULL));
    assert_eq!(count, 7);
}

#[test]
fn an_answer_is_cut_to_the_count_requested() {
    let (x, mut sizes, mut count) = (floats(b'x', &[2, 3, 4]), [0i64; 3], 0i64);
    call!(BackendGetAttribute(x, 902, INT64, 2i64, &raw mut count, &raw mut sizes));
    assert_eq!((sizes, count), ([2, 3, 0], 2));
    call!(BackendGetAttribute(x, 902, INT64, 1i64, &raw mut count, NULL));
    assert_eq!(count, 3);
}

#[test]
fn a_faulty_variant_pack_is_refused_before_anything_is_written() {
    let handle = open("cpu");
    let plan = plan(configurations(residual_layer(handle), 0)[0]);
    let (mut x, mut y, mut workspace) = (values(1, 32), [7f32; 32], vec![0u8; workspace_size(plan)]);
    let (x, space) = (address(&mut x), address(&mut workspace));
    let output = (b'y', address(&mut y));
    let with = |w, count: usize| [output, (b'x', x), (b'z', x), (b'w', w)][..3 + count].to_vec();
    refuse!(BAD_PARAM, "lacks id 119", BackendExecute(handle, plan, pack(&with(x, 0), space)));
    refuse!(BAD_PARAM, "tensor 119 is null", BackendExecute(handle, plan, pack(&with(NULL, 1), space)));
    refuse!(BAD_PARAM, "not aligned", BackendExecute(handle, plan, pack(&with(x + 1, 1), space)));
    refuse!(BAD_PARAM, "workspace is null", BackendExecute(handle, plan, pack(&with(x, 1), NULL)));
    refuse!(BAD_PARAM, "handle is null", BackendExecute(NULL, plan, pack(&with(x, 1), space)));
    refuse!(BAD_PARAM, "not been finalised", BackendExecute(handle, plan, Open::new(PACK).0));
    refuse!(BAD_PARAM, "is a Plan", BackendExecute(handle, plan, plan));
    refuse!(BAD_PARAM, "1 ids, but 0 pointers", BackendFinalize(Open::new(PACK).ints(1000, &[1]).0));
    assert_eq!(y, [7.0; 32]);
}
