//! What an H100 would choose for well-known layers, and that it compiles.

use crate::gpu::capabilities::Level;
use crate::gpu::engines::compile_tests::Compiler;
use crate::gpu::recipe::Recipe;
use crate::op::Conv;
use crate::{DType, TensorDesc};

/// Channels, side, filters, window, stride and groups.
type Layer = [usize; 6];

const STEM: Layer = [3, 224, 64, 7, 2, 1];
const POINTWISE: Layer = [1024, 14, 256, 1, 1, 1];
const NARROW: Layer = [64, 56, 64, 3, 1, 1];
const STRIDED: Layer = [128, 56, 128, 3, 2, 1];
const WIDE_WINDOW: Layer = [32, 48, 32, 13, 1, 1];
const GROUPED: Layer = [256, 28, 256, 3, 1, 32];

/// The first choice among the plain sums of products, for each pass.
fn choices(layer: Layer, batch: usize, dtype: DType, tf32: bool, level: Level) -> [(String, Recipe); 3] {
    let [channels, side, filters, window, stride, groups] = layer;
    let x = TensorDesc::new(dtype, &[batch, channels, side, side]).unwrap();
    // Only TF32 has kernels that read NCHW in a way of their own.
    let x = if tf32 && window == 1 { x } else { x.channels_last() };
    let w = TensorDesc::new(dtype, &[filters, channels / groups, window, window]).unwrap().channels_last();
    let conv = Conv::new().stride([stride; 2]).padding([window / 2; 2]).groups(groups).allow_tf32(tf32);
    let forward = conv.forward(&x, &w).unwrap();
    let y = forward.output();
    let ranked = [
        Compiler::ranked(&forward, level),
        Compiler::ranked(&conv.backward_data(y, &w, &x).unwrap(), level),
        Compiler::ranked(&conv.backward_filter(&x, y, &w).unwrap(), level),
    ];
    let is_plain = |(name, _): &(String, Recipe)| !name.contains("winograd") && !name.contains("fft");
    ranked.map(|engines| engines.into_iter().find(is_plain).unwrap())
}

#[test]
fn each_kind_of_layer_gets_its_kernel() {
    let expected = [
        (STEM, Level::Sm90, ["folding-sliding", "folding-sliding", "folded-halo"]),
        (POINTWISE, Level::Sm90, ["wgmma"; 3]),
        (WIDE_WINDOW, Level::Sm90, ["halo"; 3]),
        (GROUPED, Level::Sm90, ["merged"; 3]),
        (NARROW, Level::Sm80, ["sliding", "sliding", "halo"]),
        (STRIDED, Level::Sm80, ["mma"; 3]),
        (STRIDED, Level::Cuda, ["gemm"; 3]),
    ];
    for (layer, level, kernels) in expected {
        for ((name, _), kernel) in choices(layer, 128, DType::F16, false, level).into_iter().zip(kernels) {
            assert!(name.contains(kernel), "{layer:?} at {level:?} gets {name}");
        }
    }
}

#[test]
fn unusual_layers_get_an_engine_whose_work_is_the_useful_work() -> crate::Result<()> {
    let desc = |sizes: [usize; 4]| TensorDesc::new(DType::F16, &sizes);
    let first = |ranked: Vec<(String, Recipe)>| ranked.into_iter().next().unwrap().0;
    let data_gradients = [
        ([64, 1, 100, 300], [100, 1, 5, 300], 1),
        ([256, 3, 64, 64], [512, 3, 64, 64], 1),
        ([16, 1, 1, 100_000], [1026, 1, 1, 1024], 256),
        ([16, 64, 252, 252], [16, 64, 33, 33], 33),
    ];
    for (x, w, stride) in data_gradients {
        let (conv, x, w) = (Conv::new().stride([stride; 2]), desc(x)?, desc(w)?);
        let name = first(Compiler::ranked(&conv.backward_data(conv.forward(&x, &w)?.output(), &w, &x)?, Level::Sm90));
        assert_eq!(name, "col2im", "{x} by {w}");
    }

    let (x, w) = (desc([16, 512, 33, 33])?, desc([256, 512, 3, 3])?);
    let forward = Conv::new().dilation([36; 2]).padding([36; 2]).forward(&x, &w)?;
    assert!(first(Compiler::ranked(&forward, Level::Sm90)).starts_with("trimmed"));

    let (x, w) = (desc([1, 64, 69, 69])?, desc([1024, 64, 16, 16])?);
    let conv = Conv::new().stride([8; 2]);
    let filter_gradient = conv.backward_filter(&x, conv.forward(&x, &w)?.output(), &w)?;
    assert!(first(Compiler::ranked(&filter_gradient, Level::Sm90)).starts_with("copied"));
    Ok(())
}

#[test]
fn strict_f32_stays_off_the_tensor_cores() {
    for (name, recipe) in
        [STEM, NARROW, GROUPED].into_iter().flat_map(|layer| choices(layer, 128, DType::F32, false, Level::Sm90))
    {
        assert!(recipe.launches().all(|launch| !launch.name.contains("mma")), "{name}");
    }
}

#[test]
fn a_new_batch_size_compiles_nothing_unless_the_tile_changes() {
    let [one, other] = [120, 128].map(|batch| choices(STRIDED, batch, DType::F16, false, Level::Sm90));
    let sources = |recipe: &Recipe| {
        recipe.launches().map(|launch| crate::gpu::source::assemble(launch, Level::Sm90)).collect::<Vec<_>>()
    };
    let same_tile: Vec<_> = one.iter().zip(&other).filter(|(a, b)| a.0 == b.0).collect();
    assert!(!same_tile.is_empty());
    assert!(same_tile.iter().all(|(a, b)| sources(&a.1) == sources(&b.1)));
}

#[test]
fn tf32_filter_gradients_read_channels_last_in_place() -> crate::Result<()> {
    let mut compiler = Compiler::new();
    for [channels, filters, window] in [[512, 128, 1], [64, 256, 1], [64, 80, 3]] {
        let desc = |sizes: [usize; 4]| TensorDesc::new(DType::F32, &sizes).map(|desc| desc.channels_last());
        let (x, y) = (desc([128, channels, 28, 28])?, desc([128, filters, 28, 28])?);
        let conv = Conv::new().padding([window / 2; 2]).allow_tf32(true);
        let operation = conv.backward_filter(&x, &y, &desc([filters, channels, window, window])?)?;
        let (name, recipe) = Compiler::ranked(&operation, Level::Sm90).remove(0);
        assert!(name.starts_with("planar-turning"), "{name}");
        compiler.check(&recipe, Level::Sm90);
    }
    Ok(())
}

#[test]
fn tf32_filter_gradients_read_planes_in_place() -> crate::Result<()> {
    let x = TensorDesc::new(DType::F32, &[128, 64, 56, 56])?;
    let conv = Conv::new().padding([1; 2]).allow_tf32(true);
    let operation = conv.backward_filter(&x, &x, &TensorDesc::new(DType::F32, &[64, 64, 3, 3])?)?;
    let (name, recipe) = Compiler::ranked(&operation, Level::Sm90).remove(0);
    assert!(name.starts_with("planes"), "{name}");
    Compiler::new().check(&recipe, Level::Sm90);
    Ok(())
}

#[test]
fn the_chosen_kernels_compile() {
    let mut compiler = Compiler::new();
    let cases = [
        (STEM, DType::F16, false, Level::Sm90),
        (STRIDED, DType::BF16, false, Level::Sm90),
        (STRIDED, DType::F32, true, Level::Sm90),
        (POINTWISE, DType::F32, true, Level::Sm90),
        (POINTWISE, DType::F64, false, Level::Sm90),
        (POINTWISE, DType::F16, false, Level::Sm80),
        (NARROW, DType::F16, false, Level::Sm80),
        (WIDE_WINDOW, DType::F64, false, Level::Sm80),
        (POINTWISE, DType::F32, false, Level::Cuda),
        (NARROW, DType::F32, false, Level::Cuda),
        (WIDE_WINDOW, DType::F32, false, Level::Cuda),
    ];
    for (layer, dtype, tf32, level) in cases {
        for (_, recipe) in choices(layer, 128, dtype, tf32, level) {
            compiler.check(&recipe, level);
        }
    }
}
