//! Damaged files and wild operators give an answer or an error, and never a panic.

use kernite_onnx::proto::*;
use kernite_onnx::{Array, Session};
use testkit::{Random, fuzz};

use crate::notation::*;
use crate::operators::{COMPOSED, OF_ONNX_RUNTIME, OLD_FORMS, ON_THE_HOST};

/// Sound nodes of the operators that have no line with an answer.
const OTHERS: &str = "
    Conv f[1,4,5,5] f[2,2,3,3] f[2] group:2 strides:[1,2] dilations:[1,1] pads:[1,0,1,1]
    Conv f[1,2,5] f[2,2,2] auto_pad:SAME_LOWER strides:[2]
    ConvTranspose f[1,2,3,3] f[2,1,2,2] f[2] group:2 strides:[2,2] output_padding:[1,0] pads:[0,1,0,0] dilations:[1,1]
    ConvTranspose f[1,2,3] f[2,1,2] strides:[2] output_shape:[7]
    MaxPool f[1,2,5,5] kernel_shape:[2,3] strides:[2,2] pads:[1,0,0,1] ceil_mode:1
    AveragePool f[1,2,5,5] kernel_shape:[2,3] strides:[2,2] pads:[1,0,0,1] count_include_pad:1
    GlobalLpPool f[1,2,3] p:3
    GlobalMaxPool f[1,2,3]
    LRN f[1,4,2,2] size:3 alpha:0.5 beta:0.5 bias:1.0
    Gemm f[3,2] f[3,4] f[4] transA:1 alpha:2.0 beta:0.5
    MatMul f[2,1,2,3] f[2,3,2]
    BatchNormalization f[2,2,3] f[2] f[2] f[2] f=1,2 epsilon:0.1 training_mode:0
    LayerNormalization f[2,2,3] f[2,3] f[2,3] axis:1 epsilon:0.1
    RMSNormalization f[2,3] f[3] axis:-1
    GroupNormalization f[1,4,3] f[4] f[4] num_groups:2
    InstanceNormalization f[1,2,3] f[2] f[2]
    Softmax f[2,3] axis:0
    LogSoftmax@11 f[2,3,2] axis:1
    ArgMax f[2,3] axis:1 keepdims:0
    ReduceLogSumExp f[2,3] i=1 keepdims:1 noop_with_empty_axes:0
    Resize f[1,1,3,3] - f=1,1,2,0.5 mode:cubic antialias:1 cubic_coeff_a:-0.5 exclude_outside:1
    Resize f[1,1,3,3] - - i=4,5 axes:[2,3] keep_aspect_ratio_policy:not_larger
    GridSample f[1,2,3,3] f[1,2,2,2] align_corners:1
    GridSample f[1,2,3,3] f[1,2,2,2] mode:cubic padding_mode:reflection
    LSTM f[3,2,2] f[2,8,2] f[2,8,2] f[2,16] j=3,1 f[2,2,2] f[2,2,2] hidden_size:2 direction:bidirectional
    GRU f[2,3,2] f[1,6,2] f[1,6,2] f[1,12] hidden_size:2 layout:1 linear_before_reset:1
    Attention f[2,2,2,2] f[2,1,3,2] f[2,1,3,2] f[2,3] - - i=3,2 left_window_size:1 right_window_size:1 scale:1.0
    Reshape f[2,3] i=0,-1,1 allowzero:0
    Flatten f[2,3] axis:1
    Transpose f[2,3,1] perm:[2,0,1]
    Expand f[2,1] i=2,1,3
    Tile f[2,2] i=2,3
    Slice f[4,3] i=3,0 i=-9,2 i=0,1 i=-2,1
    Concat f[2,1] f[2,3] axis:1
    Gather f[3,2] i[2,1]=2,-1 axis:0
    Pad f[3,3] i=1,2 - i=1 mode:reflect
    Pad f[3,3] i=1,-1,0,2 f[]=1
    DepthToSpace f[1,8,1,2] blocksize:2
    SpaceToDepth f[1,1,2,4] blocksize:2
    ConstantOfShape i=2,3
    Shape f[2,3] start:1 end:2
    Where b[2] f[2,1] f[]
    Mod i=5,-7 i=3 fmod:0
    Div j=5,-7 j=-1
    Pow i=2,3 f=2
    BitShift u=1,2 u=3 direction:LEFT
    Cast f[3] to:6
    Clip f[3] f[]=0 f[]=1
    PRelu f[2,3] f[3]
    Max f[2] f[2,1] f[]
    Dropout f[3] f[]=0.5 b[]=1 seed:1
    Bernoulli f[3] dtype:9
    Multinomial f[2,3] sample_size:2
    RandomNormal shape:[2,3] dtype:11
    BlackmanWindow i[]=5 periodic:0 output_datatype:11
    Unique f[3,2] axis:0";

/// Each is small, or past a limit even when a small one divides it. Sizes in between are sound, and only slow.
const EDGES: [i64; 14] = [0, 0, 1, 1, 2, 3, 4, 7, -1, -2, 33, 1 << 50, i64::MAX, i64::MIN];
const REAL_EDGES: [f32; 8] = [0.0, -1.0, 0.5, 3.0, 1e-30, 1e30, f32::INFINITY, f32::NAN];

/// One entry more, fewer or changed.
fn vary<T: Copy>(random: &mut Random, list: &mut Vec<T>, edges: &[T]) {
    let at = random.size(0..=list.len());
    let (removed, added) = random.pick(&[(1, 1), (1, 1), (1, 1), (1, 1), (0, 1), (1, 0)]);
    list.splice(at..list.len().min(at + removed), std::iter::repeat_n(random.pick(edges), added));
}

fn varied(random: &mut Random, old: &Array) -> Array {
    let letters = ["f", "d", "h", "i", "j", "u", "s", "b"];
    let own = letters.into_iter().find(|letter| from_values(letter, &[0], &[]).element_type() == old.element_type());
    let (mut letter, mut sizes, mut values) = (own.unwrap(), old.sizes().to_vec(), values(old));
    match random.size(0..=5) {
        0 => letter = random.pick(&letters),
        1 | 2 => vary(random, &mut sizes, &[0, 1, 2, 3, 5]),
        _ if "fdh".contains(letter) => vary(random, &mut values, &REAL_EDGES.map(f64::from)),
        _ => vary(random, &mut values, &EDGES.map(|edge| edge as f64)),
    }
    // The greatest i32 is a sound size, which would take gigabytes.
    values.iter_mut().filter(|_| letter == "j").for_each(|value| *value = value.clamp(-99.0, 99.0));
    values.resize(sizes.iter().product(), 1.0);
    from_values(letter, &sizes, &values)
}

#[test]
fn wild_operators() {
    let lines = [OLD_FORMS, ON_THE_HOST, COMPOSED, OF_ONNX_RUNTIME, OTHERS].into_iter().flat_map(str::lines);
    let sound = Vec::from_iter(lines.filter(|line| !line.is_empty()).map(|line| {
        let (node, outputs) = line.split_once(" => ").unwrap_or((line, "one"));
        Single::new(node, outputs.split(' ').count())
    }));
    let device = cpu();
    sound.iter().for_each(|single| drop(single.run(&device, 1).unwrap()));
    fuzz("operators", 10_000, |random| {
        let mut single = random.pick(&sound);
        for _ in 0..random.size(1..=3) {
            let (inputs, attributes) = (&mut single.inputs, &mut single.node.attribute);
            let at = random.size(0..=inputs.len() + attributes.len());
            if let Some(input) = inputs.get_mut(at) {
                *input = input.as_ref().filter(|_| random.chance(0.95)).map(|old| varied(random, old));
            } else if let Some(attribute) = attributes.get_mut(at - inputs.len()) {
                (attribute.i, attribute.f) = (Some(random.pick(&EDGES)), Some(random.pick(&REAL_EDGES)));
                vary(random, &mut attribute.ints, &EDGES);
                vary(random, &mut attribute.floats, &REAL_EDGES);
                attribute.s = attribute.s.as_ref().map(|text| random.damaged(text));
            } else if random.chance(0.5) {
                single.node.output.push(format!("extra{}", single.node.output.len()));
            } else {
                // Inputs that share a size lose it together, so that they still fit each other.
                let size = random.size(1..=4);
                for array in inputs.iter_mut().flatten().filter(|array| array.sizes().contains(&size)) {
                    let sizes = Vec::from_iter(array.sizes().iter().map(|&own| if own == size { 0 } else { own }));
                    *array = Array::from_bytes(array.element_type(), &sizes, []).unwrap();
                }
            }
        }
        single.run(&device, random.pick(&[0, 1, 99])).is_ok()
    });
}

#[test]
fn damaged_files() {
    let mut sound = doubling();
    sound.functions.push(function("Twice", graph("a", &["b = Add a a"], "b")));
    let main = sound.graph.as_mut().unwrap();
    main.node.extend(["t = own.Twice y", "p = MatMul t w", "z = Mul p sparse"].map(node));
    main.input.truncate(1);
    main.output[0].name = "z".into();
    let constants = [("w", "f[2,3]"), ("most", "i[]=3"), ("limit", "f[]=9"), ("sparse", "f=1"), ("", "i=1")];
    main.initializer.extend(constants.map(|(name, text)| TensorProto::from_array(name, &array(text))));
    let (indices, values) = (main.initializer.pop(), main.initializer.pop());
    main.sparse_initializer.push(SparseTensorProto { values, indices, dims: vec![3] });
    let (bytes, device) = (sound.encode_to_vec(), cpu());
    let run = |bytes: Vec<u8>| Session::from_bytes(&device, bytes)?.run([("x", array("f=1,2"))]);
    run(bytes.clone()).unwrap();
    fuzz("files", 20_000, |random| {
        // Most damage breaks the framing, so half of the files have one byte changed in place.
        let mut damaged = if random.chance(0.5) { random.damaged(&bytes) } else { bytes.clone() };
        if damaged == bytes {
            damaged[random.size(0..=bytes.len() - 1)] =
                if random.chance(0.5) { random.pick(&bytes) } else { random.bits() as u8 };
        }
        run(damaged).is_ok()
    });
}
