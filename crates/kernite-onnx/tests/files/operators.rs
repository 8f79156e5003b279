//! Operators against answers that are worked out by hand or by a plain loop.

use std::f64::consts::TAU;

use kernite_onnx::Array;
use testkit::Random;

use crate::notation::*;

/// Each line is a node, and after the arrow its outputs. They hold for inputs that are fed and that are constant.
#[track_caller]
fn check(cases: &str) {
    let mut failed = 0;
    for line in cases.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (node, outputs) = line.split_once(" => ").unwrap();
        let expected = arrays(outputs);
        for constants_from in [0, 1, 99] {
            let context = format!("{line}, constant from {constants_from}");
            let found = Single::new(node, expected.len()).run(&cpu(), constants_from);
            let verdict =
                || assert_close(&found.unwrap_or_else(|error| panic!("{context}: {error}")), &expected, &context);
            failed += usize::from(std::panic::catch_unwind(std::panic::AssertUnwindSafe(verdict)).is_err());
        }
    }
    assert_eq!(failed, 0);
}

pub const OLD_FORMS: &str = "
    Squeeze@11 f[1,2,1]=1,2 axes:[0] => f[2,1]=1,2
    Unsqueeze@11 f=1,2 axes:[0,-1] => f[1,2,1]=1,2
    Split@11 f=1,2,3 split:[1,2] => f=1 f=2,3
    Split@13 f=1,2,3,4 => f=1,2 f=3,4
    Slice@9 f[2,2]=1,2,3,4 starts:[1] ends:[9] axes:[1] => f[2,1]=2,4
    Pad@10 d=1,2 pads:[1,0] value:7.0 => d=7,1,2
    Clip@10 d=-3,0,3 max:2.0 => d=-3,0,2
    ReduceSum@11 f[2,2]=1,2,3,4 axes:[1] keepdims:0 => f=3,7
    ReduceMax@17 f[2,2]=1,2,3,4 => f[1,1]=4
    TopK@9 f=1,3,2 k:2 => f=3,2 i=1,2
    Dropout@10 f=1,2 ratio:0.5 => f=1,2
    Upsample@7 f[1,1,1,2]=1,2 scales:[1.0,1.0,1.0,2.0] => f[1,1,1,4]=1,1,2,2
    Upsample@9 f[1,1,1,2]=1,2 f=1,1,1,2 mode:bilinear => f[1,1,1,4]=1,1.5,2,2
    Resize@11 f[1,1,2]=1,2 f[0] f[0] i=1,1,4 => f[1,1,4]=1,1,2,2
    Resize@10 f[3,1]=1,2,3 f=0.7,2 => f[2,2]=1,1,3,3
    Scatter@9 f=1,2,3 i=2 f=9 => f=1,2,9
    Hardmax@11 f[1,2,2]=1,2,4,3 => f[1,2,2]=0,0,1,0
    DFT@17 f[1,2,1,1]=1,2 => f[1,2,1,2]=3,0,-1,0
    HammingWindow@17 i[]=2 => f=0.0869565,1";

pub const ON_THE_HOST: &str = "
    GatherElements f[2,2]=1,2,3,4 j[2,1]=-1,0 axis:1 => f[2,1]=2,3
    GatherND s[2,2,2]=1,2,3,4,5,6,7,8 i[2,1]=1,0 batch_dims:1 => s[2,2]=3,4,5,6
    GatherND f[2,2]=1,2,3,4 i[0,2] => f[0]
    ScatterND f[2,2]=1,2,3,4 i[2,1]=1,1 f[2,2]=1,1,2,2 reduction:add => f[2,2]=1,2,6,7
    ScatterElements i=-4,0 i=0,0 i=0,0 reduction:mean => i=-2,0
    TensorScatter f[1,3,1]=1,2,3 f[1,2,1]=8,9 i=2 mode:circular => f[1,3,1]=9,2,8
    MaxUnpool f[1,1,2]=5,6 i[1,1,2]=1,2 kernel_shape:[2] strides:[2] => f[1,1,4]=0,5,6,0
    TopK f[3,2]=1,-0,1,0,nan,-1 i=2 axis:0 => f[2,2]=nan,0,1,0 i[2,2]=2,0,0,1
    ArgMin s[2,3]=-1,-128,-128,0,5,0 axis:1 select_last_index:1 => i[2,1]=2,2
    Unique i=3,-1,3,2 sorted:0 => i=3,-1,2 i=0,1,3 i=0,1,0,2 i=2,1,1
    NonZero b[2,2]=0,1,1,0 => i[2,2]=0,1,1,0
    Compress f[2,2]=1,2,3,4 b=0,1 axis:1 => f[2,1]=2,4
    Trilu i[2,3]=1,2,3,4,5,6 i[]=1 upper:0 => i[2,3]=1,2,0,4,5,6
    EyeLike f[2,3] k:1 dtype:7 => i[2,3]=0,1,0,0,0,1
    OneHot i=-1,5 i[]=3 f=0,7 => f[2,3]=0,0,7,0,0,0
    Range f[]=0 f[]=0.3 f[]=0.1 => f=0,0.1,0.2,0.3
    Range i[]=5 i[]=-2 i[]=-3 => i=5,2,-1
    ReverseSequence f[3,2]=1,2,3,4,5,6 i=2,3 => f[3,2]=3,6,1,4,5,2
    CenterCropPad f[1,3]=1,2,3 i=3,1 => f[3,1]=0,2,0
    CumSum j[2,2]=1,2,3,4 i[]=-1 exclusive:1 reverse:1 => j[2,2]=2,0,4,0
    CumProd f=2,3,4 i[]=0 => f=2,6,24
    LogCumSumExp f=-inf,1000,1000 => f=-inf,1000,1000.693147
    ReduceMean i[2,2]=-1,-2,1,2 i=1 => i[2,1]=-1,1
    ReduceMin s[2,0] i=1 keepdims:0 => s=127,127
    ReduceMax b[2,2]=0,0,0,1 i=1 keepdims:0 => b=0,1
    MatMul i[2,1,2]=1,2,3,4 i=5,6 => i[2,1]=17,39
    Det d[2,2,2]=0,1,2,3,1,2,2,4 => d=-2,0
    GroupedMatMul f[1,2]=1,2 f[2,2,1]=1,1,2,3 i[1,2]=1,0 f[2,1]=10,20 => f[1,2,1]=28,13
    LinearAttention f[1,2,1]=1,2 f[1,2,1]=1,1 f[1,2,1]=4,6 - - f[1,2,1]=0.5,0.5 q_num_heads:1 kv_num_heads:1 update_rule:delta => f[1,2,1]=2,8
    MaxPool u[1,1,4]=1,9,3,2 kernel_shape:[2] dilations:[2] pads:[0,1] => u[1,1,3]=3,9,3 i[1,1,3]=2,1,2
    AveragePool f[1,1,4]=1,2,3,4 kernel_shape:[2] dilations:[2] auto_pad:SAME_UPPER => f[1,1,4]=2,2,3,3
    AveragePool f[1,1,4]=2,2,2,2 kernel_shape:[2] dilations:[2] strides:[2] ceil_mode:1 count_include_pad:1 => f[1,1,2]=2,1
    LpPool f[1,1,3]=3,-4,0 kernel_shape:[2] => f[1,1,2]=5,4
    Col2Im f[1,2,2]=1,2,3,4 i=3 i=2 => f[1,1,3]=1,5,4
    Resize u[1,2]=0,10 - - i=1,4 mode:linear coordinate_transformation_mode:align_corners => u[1,4]=0,3,7,10
    Resize f=0,10 f=0.5,1.5 - i=3 mode:linear coordinate_transformation_mode:tf_crop_and_resize extrapolation_value:7.0 => f=5,10,7
    GridSample f[1,1,2]=2,4 f[1,3,1]=-1,0,2 padding_mode:reflection => f[1,1,3]=2,3,3
    AffineGrid f[1,2,3]=1,0,1,0,2,0 i=1,1,2,1 => f[1,2,1,2]=1,-1,1,1
    DeformConv f[1,1,1,3]=1,2,4 f[1,1,1,2]=1,10 f[1,4,1,2]=0,0,0.5,0,0,0,0,0.5 => f[1,1,1,2]=21.5,22
    RoiAlign f[1,1,2,2]=1,2,3,4 f[1,4]=0,0,2,2 i=0 output_width:2 => f[1,1,1,2]=2,3
    NonMaxSuppression f[1,3,4]=0,0,2,2,2,2,0,0.5,5,5,6,6 f[1,1,3]=-2,-1,-3 i=9 f=0.5 => i[2,3]=0,0,1,0,0,2
    STFT f[1,4,1]=1,2,3,4 i[]=2 f=1,2 => f[1,2,2,2]=5,0,-3,0,11,0,-5,0
    DFT f[3,2]=10,0,-2,2,-2,0 - i[]=0 inverse:1 onesided:1 => f[4,1]=1,2,3,4
    MelWeightMatrix i[]=1 i[]=8 i[]=80 f[]=0 f[]=40 => f[5,1]=0,1,0,0,0
    NegativeLogLikelihoodLoss f[3,2]=1,2,3,4,5,6 i=1,-9,0 f=1,3 ignore_index:-9 => f[]=-2.75
    SoftmaxCrossEntropyLoss f[1,2]=1000,1000 i=1 reduction:sum => f[]=0.693147
    RNN f[2,1,1]=1,-9 f[1,1,1]=2 f[1,1,1]=1 activations:[Affine] activation_alpha:[2.0] activation_beta:[1.0] clip:3.0 => f[2,1,1,1]=5,-5
    GRU f[1,1,1]=1 f[1,3,1]=0.25,0.5,1 f[1,3,1]=0,0,2 - - f[1,1,1]=4 activations:[Relu,Relu] => f[1,1,1,1]=4.75
    LSTM f[1,1,1]=1 f[1,4,1]=1,1,1,2 f[1,4,1]=0,0,0,0 - - - f[1,1,1]=2 f[1,3]=1,0.5,0 activations:[Relu,Relu,Relu] => f[1,1,1,1]=40
    BitCast f=1 to:6 => j=1065353216
    Pack u=0,1,2,0,1,1,2 radix:3 group_size:5 => u=102,7
    Unpack u=136,198,250 i[]=8 bits:3 => u=0,1,2,3,4,5,6,7";

pub const COMPOSED: &str = "
    Einsum f[2,2]=1,2,3,4 equation:ii => f[]=5
    Einsum f[2,1,2]=1,2,3,4 f[2,2]=1,0,1,1 f=1,10 equation:...i,ji,j->j... => f[2,2,1]=1,3,30,70
    Einsum f[1,2]=1,2 f[2,2]=1,2,3,4 equation:bi,bi->b => f=5,11
    Pad j=1,2,3 i=-4,2 j[]=7 => j=7
    Gemm f[2,2,1]=1,2,3,4 f[2,1]=1,10 transA:1 => f[2,1,1]=21,43
    ReduceLogSumExp h[256,256] => h[1,1]=11.5381
    RNN f[1,1,1]=1 f[1,1,1]=1 f[1,1,1]=1 - j=0 f[1,1,1]=5 => f[1,1,1,1]=0 f[1,1,1]=0
    LpNormalization f[2,2]=3,-4,0,0 => f[2,2]=0.6,-0.8,0,0
    MeanVarianceNormalization f[2,2]=1,3,10000,10004 axes:[1] => f[2,2]=-1,1,-1,1
    SwiGLU f=0,2 f=5,3 alpha:0.0 => f=0,3
    CausalConvWithState f[1,1,1]=3 f[1,1,2]=10,1 f=0.5 f[1,1,2]=1,2 dilation:2 => f[1,1,1]=13.5 f[1,1,2]=2,3
    RotaryEmbedding f[1,1,3]=1,2,7 f[2,1]=1,0 f[2,1]=0,1 i[1,1]=1 num_heads:1 rotary_embedding_dim:2 => f[1,1,3]=-2,1,7
    Attention f[1,2,1]=0,0 f[1,2,1]=1,2 f[1,2,1]=2,4 - f[1,1,1,1]=1 f[1,1,1,1]=0 q_num_heads:1 kv_num_heads:1 is_causal:1 => f[1,2,1]=1,2
    Attention f[1,2,1,1]=0,0 f[1,1,3,1]=1,2,3 f[1,1,3,1]=2,4,9 b[2,1,2]=1,1,0,0 softcap:2.0 => f[1,2,1,1]=3,0
    QuantizeLinear f=-999,0.25,0.75,999 f[]=0.5 s[]=1 => s=-128,1,3,127
    DequantizeLinear u[1,3]=1,2,3 f[1,2]=2,10 u[1,2]=2,0 block_size:2 => f[1,3]=-2,0,30
    DynamicQuantizeLinear f=-1,0,4.1 => u=0,50,255 f[]=0.02 u[]=50
    MatMulInteger u[2,1]=3,4 s[1,2]=-128,5 u=1,0 s=127,0 => j[2,2]=-510,10,-1020,20
    ConvInteger u[1,1,2]=3,4 u[2,1,2]=1,2,3,4 u[]=1 u=0,3 pads:[1,0] => j[1,2,2]=4,8,2,3
    QLinearConv u[1,1,2]=3,4 f[]=2 u[]=1 s[2,1,1]=1,-2 f=1,2 s=0,0 f[]=4 u[]=9 j=4,0 => u[1,2,2]=12,13,5,3
    QLinearMatMul s[1,2]=3,4 f[]=2 s[]=1 s[2,1]=1,2 f[]=1 s[]=0 f[]=4 s[]=-9 => s[1,1]=-5";

pub const OF_ONNX_RUNTIME: &str = "
    com.microsoft.QLinearAdd s=1,2 f[]=2 s[]=1 s=4 f[]=1 - f[]=2 => s=2,3
    com.microsoft.QLinearGlobalAveragePool u[1,1,2]=2,6 f[]=1 u[]=0 f[]=2 u[]=1 => u[1,1,1]=3
    com.microsoft.QLinearConcat f[]=2 u[]=0 u=4 f[]=1 u[]=0 u=4 f[]=2 u[]=1 axis:0 => u=2,3
    com.microsoft.QGemm u[1,2]=2,3 f[]=2 u[]=1 s[1,2]=3,4 f[]=0.5 s[]=0 j=1 transB:1 alpha:2.0 => f[1,1]=24
    com.microsoft.DynamicQuantizeMatMul f[1,2]=255,1 s[2,1]=1,2 f[]=2 - f=1 => f[1,1]=515
    com.microsoft.MatMulNBits f[1,3]=1,10,100 u[1,2,1]=33,4 f=1,2 u=33 K:3 N:1 block_size:2 => f[1,1]=410
    com.microsoft.RotaryEmbedding f[1,2,2]=1,2,3,4 i=0 f[2,1]=1,0 f[2,1]=0,1 => f[1,2,2]=1,2,-4,3
    com.microsoft.MultiHeadAttention f[1,1,1]=0 f[1,2,1]=1,2 f[1,2,1]=2,4 f=0,0,1 j[1,2]=0,1 num_heads:1 => f[1,1,1]=5
    com.microsoft.GroupQueryAttention f[2,1,3]=0,7,8,0,7,8 - - f[2,1,2,1]=1,9,9,9 f[2,1,2,1]=2,9,9,9 j=1,0 j[]=2 num_heads:1 kv_num_heads:1 => f[2,1,1]=5,8 f[2,1,2,1]=1,7,7,0
    com.microsoft.BiasGelu f=1,-1 f=-1,21 => f=0,20
    com.microsoft.SkipLayerNormalization f[1,2]=1,0 f[1,2]=0,5 f=1,2 f=3,3 => f[1,2]=2,5";

#[test]
fn old_opsets_mean_what_they_meant() {
    check(OLD_FORMS);
}

#[test]
fn operators_on_the_host() {
    check(ON_THE_HOST);
}

#[test]
fn operators_that_are_made_of_others() {
    check(COMPOSED);
}

#[test]
fn operators_of_onnx_runtime() {
    check(OF_ONNX_RUNTIME);
}

#[test]
fn a_small_loss_is_not_rounded_to_zero() {
    for (text, expected) in [("LogSoftmax f=0,-30", -1.0), ("SoftmaxCrossEntropyLoss d[1,2]=0,-30 i=0", 1.0)] {
        let found = values(&Single::new(text, 1).run(&cpu(), 99).unwrap()[0])[0];
        assert!((found * 30f64.exp() - expected).abs() < 1e-5, "{text}: {found}");
    }
}

#[test]
fn an_index_out_of_range_is_named() {
    for text in [
        "GatherElements f[3] i=3",
        "GatherND f[3] i[1,1]=-4",
        "ScatterND f[3] i[1,1]=3 f=0",
        "ScatterElements f[3] i=-4 f=0",
    ] {
        assert_fails(Single::new(text, 1).run(&cpu(), 99), "out of range for an axis of size 3");
    }
}

fn run_with(text: &str, outputs: usize, inputs: &[Array], constants_from: usize) -> Vec<Array> {
    let single = Single { inputs: inputs.iter().cloned().map(Some).collect(), ..Single::new(text, outputs) };
    single.run(&cpu(), constants_from).unwrap()
}

#[test]
fn integer_sums_are_exact_past_the_digits_of_f32() {
    let mut random = Random::new(1);
    for (channels, least) in [(16, 0), (64, 200)] {
        let mut bytes = |sizes: &[usize]| {
            from_values(
                "u",
                sizes,
                &Vec::from_iter((0..sizes.iter().product()).map(|_| random.size(least..=255) as f64)),
            )
        };
        let (x, w) = (bytes(&[1, channels, 18, 18]), bytes(&[32, channels, 3, 3]));
        let (pixels, weights, depth) = (values(&x), values(&w), channels * 9);
        let patch = |at: usize, tap: usize| pixels[tap / 9 * 324 + (at / 16 + tap % 9 / 3) * 18 + at % 16 + tap % 3];
        let sum = |at: usize| (0..depth).map(|tap| weights[at / 256 * depth + tap] * patch(at % 256, tap)).sum::<f64>();
        let sums = Vec::from_iter((0..32 * 256).map(sum));
        let patches = Vec::from_iter((0..depth * 256).map(|at| patch(at % 256, at / 256)));
        let matrices = [from_values("u", &[32, depth], &weights), from_values("u", &[depth, 256], &patches)];
        for constants_from in [1, 2] {
            assert!(values(&run_with("ConvInteger", 1, &[x.clone(), w.clone()], constants_from)[0]) == sums);
            assert!(values(&run_with("MatMulInteger", 1, &matrices, constants_from)[0]) == sums);
        }
    }
}

#[test]
fn transforms_of_every_kind_of_length_match_the_plain_sum() {
    for length in [1, 2, 12, 49, 61, 67, 134, 400] {
        let signal = array(&format!("d[5,{length},2]"));
        let samples = values(&signal);
        let bin = |at: usize| {
            let terms = samples[at / length * length * 2..][..length * 2].chunks(2).enumerate().map(|(step, parts)| {
                let (sin, cos) = (-TAU * (step * (at % length)) as f64 / length as f64).sin_cos();
                [parts[0] * cos - parts[1] * sin, parts[0] * sin + parts[1] * cos]
            });
            terms.fold([0.0; 2], |sum, term| [sum[0] + term[0], sum[1] + term[1]])
        };
        let spectrum = [from_values("d", &[5, length, 2], &Vec::from_iter((0..5 * length).flat_map(bin)))];
        let signal = [signal];
        assert_close(&run_with("DFT", 1, &signal, 1), &spectrum, &format!("length {length}"));
        assert_close(&run_with("DFT inverse:1", 1, &spectrum, 1), &signal, &format!("inverse of length {length}"));
    }
}

#[test]
fn top_k_is_the_start_of_a_stable_sort() {
    let mut random = Random::new(2);
    for count in [1, 7, 300, 1000] {
        let scores = Vec::from_iter((0..1000).map(|_| random.size(0..=200) as f64 - 100.0));
        let mut order = Vec::from_iter(0..1000);
        order.sort_by(|&a, &b| scores[b].total_cmp(&scores[a]));
        let found = run_with("TopK", 2, &[from_values("f", &[1000], &scores), array(&format!("i={count}"))], 1);
        assert_eq!(values(&found[1]), Vec::from_iter(order[..count].iter().map(|&at| at as f64)));
    }
}

#[test]
fn random_numbers_have_their_moments_and_repeat_only_with_a_seed() {
    for (text, mean, variance) in [
        ("RandomNormal shape:[40000] mean:1.0 scale:2.0", 1.0, 4.0),
        ("RandomUniformLike h[40000] low:-3.0 high:3.0", 0.0, 3.0),
        ("Multinomial f[1,3]=0,-inf,0 sample_size:40000", 1.0, 1.0),
    ] {
        let draw = |seed: &str| values(&Single::new(&format!("{text} {seed}"), 1).run(&cpu(), 0).unwrap()[0]);
        let drawn = draw("seed:1.0");
        let moment = |power: i32| drawn.iter().map(|value| (value - mean).powi(power)).sum::<f64>() / 40000.0;
        assert!(moment(1).abs() < 0.04 && (moment(2) / variance - 1.0).abs() < 0.03, "{text}");
        assert!(drawn == draw("seed:1.0") && drawn != draw("seed:2.0") && draw("") != draw(""), "{text}");
    }
}
