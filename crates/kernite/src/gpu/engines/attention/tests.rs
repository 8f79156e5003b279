//! What an H100 would choose for attention, that it compiles, and that a new length needs no new kernel.

use super::super::compile_tests::Compiler;
use crate::gpu::capabilities::Level;
use crate::gpu::recipe::Recipe;
use crate::gpu::source;
use crate::op::{Attention, Diagonal};
use crate::{DType, Result, TensorDesc};

fn rows(dtype: DType, heads: usize, length: usize, width: usize) -> Result<TensorDesc> {
    TensorDesc::new(dtype, &[8, length, heads, width])?.permute(&[0, 2, 1, 3])
}

#[test]
fn tiles_compile() -> Result<()> {
    let (mut compiler, level) = (Compiler::new(), Level::Cuda);
    let (x, wide) = (rows(DType::F32, 6, 197, 64)?, rows(DType::F64, 4, 300, 256)?);
    let (bias, lengths) = (TensorDesc::new(DType::F32, &[6, 197, 197])?, TensorDesc::new(DType::I32, &[8])?);
    let (seed, statistics) = (TensorDesc::new(DType::I64, &[])?, TensorDesc::new(DType::F32, &[8, 6, 197])?);
    let everything = Attention::new().window(Diagonal::BottomRight).bias(&bias).dropout(&seed, &seed);
    let everything = everything.lengths(Some(&lengths), Some(&lengths));
    compiler.check_best(&Attention::new().forward(&wide, &wide, &wide)?, level);
    compiler.check_best(&everything.forward(&x, &x, &x)?.with_statistics(&statistics)?, level);
    compiler.check_best(&everything.backward(&x, &x, &x, &x, &x, &statistics)?.with_bias_gradient(&bias)?, level);
    Ok(())
}

#[test]
fn decoding_splits_the_keys_and_compiles_once() -> Result<()> {
    let (mut compiler, level) = (Compiler::new(), Level::Sm90);
    let (pages, q) = (TensorDesc::new(DType::I32, &[8, 512])?, rows(DType::BF16, 32, 1, 128)?);
    let pool = TensorDesc::new(DType::BF16, &[4096, 8, 16, 128])?;
    let paged = Attention::new().paged(Some(&pages), Some(&pages), 8192);
    let split = |operation| Compiler::ranked(&operation, level).swap_remove(0);
    compiler.check(&split(paged.forward(&q, &pool, &pool)?).1, level);
    for heads in [32, 8] {
        let mut sources = Vec::new();
        for length in [2, 3, 777, 8192] {
            let cache = rows(DType::BF16, heads, length, 128)?;
            let (engine, recipe) = split(Attention::new().forward(&q, &cache, &cache)?);
            assert_eq!(engine, "attention-split-keys");
            compiler.check(&recipe, level);
            sources.push(Vec::from_iter(recipe.launches().map(|launch| source::assemble(launch, level))));
        }
        assert!(sources.iter().all(|source| *source == sources[0]));
    }
    Ok(())
}

/// The offers for the forward pass and for the backward one, best first.
fn offers(settings: &Attention, [length, width]: [usize; 2], level: Level) -> Result<[Vec<(String, Recipe)>; 2]> {
    let (q, k) = (rows(DType::BF16, 16, length, width)?, rows(DType::BF16, 4, length, width)?);
    let statistics = TensorDesc::new(DType::F32, &[8, 16, length])?;
    let forward = settings.forward(&q, &k, &k)?.with_statistics(&statistics)?;
    Ok([
        Compiler::ranked(&forward, level),
        Compiler::ranked(&settings.backward(&q, &k, &k, &q, &q, &statistics)?, level),
    ])
}

/// Settings, with a length and a width. The first three reach every path of the kernels between them.
fn usual_problems() -> Result<Vec<(Attention, [usize; 2])>> {
    let (plain, causal) = (Attention::new(), Attention::new().causal(Diagonal::TopLeft));
    let (mask, padding) =
        (TensorDesc::new(DType::BF16, &[8, 1, 512, 512])?, TensorDesc::new(DType::F32, &[8, 1, 1, 512])?);
    let (lengths, seed) = (TensorDesc::new(DType::I32, &[8])?, TensorDesc::new(DType::I64, &[])?);
    let window = Attention::new().window(Diagonal::BottomRight).lengths(Some(&lengths), Some(&lengths));
    Ok(vec![
        (causal.clone(), [4096, 128]),
        (plain.clone().bias(&mask), [512, 64]),
        (window.clone().bias(&padding).dropout(&seed, &seed), [512, 96]),
        (plain.clone(), [4096, 128]),
        (causal.clone(), [1024, 64]),
        (plain.clone(), [197, 64]),
        (plain.clone(), [4096, 40]),
        (plain.bias(&padding), [512, 64]),
        (causal.clone().dropout(&seed, &seed), [1024, 64]),
        (window, [2048, 128]),
        (causal, [2048, 256]),
    ])
}

#[test]
fn halves_take_the_best_tensor_cores_that_there_are() -> Result<()> {
    for (settings, sizes) in usual_problems()? {
        for (level, engine) in [(Level::Sm90, "attention-wgmma"), (Level::Sm80, "attention-mma")] {
            for ranked in offers(&settings, sizes, level)? {
                println!("{sizes:?}: {}, {:.0} us", ranked[0].0, ranked[0].1.seconds() * 1e6);
                assert!(ranked[0].0.starts_with(engine), "{sizes:?} at {level:?} gets {}", ranked[0].0);
            }
        }
    }
    let (q, cache) = (rows(DType::BF16, 32, 1, 128)?, rows(DType::BF16, 8, 8192, 128)?);
    assert_eq!(
        Compiler::ranked(&Attention::new().forward(&q, &cache, &cache)?, Level::Sm90)[0].0,
        "attention-split-keys"
    );
    Ok(())
}

#[test]
fn a_new_length_compiles_nothing_unless_the_tile_changes() -> Result<()> {
    let (causal, mut kernels) = (Attention::new().causal(Diagonal::TopLeft), std::collections::HashSet::new());
    for length in (500..9000).step_by(333) {
        for ranked in offers(&causal, [length, 128], Level::Sm90)? {
            kernels.extend(ranked[0].1.launches().map(|launch| source::assemble(launch, Level::Sm90)));
        }
    }
    assert!(kernels.len() <= 8, "{} kernels", kernels.len());
    Ok(())
}

/// Compiles the first `count` offers for each problem.
fn compile(problems: &[(Attention, [usize; 2])], count: usize) -> Result<()> {
    let mut compiler = Compiler::new();
    for ((settings, sizes), level) in
        problems.iter().flat_map(|problem| [(problem, Level::Sm90), (problem, Level::Sm80)])
    {
        // The largest tiles on `mma.sync` spill a few addresses, which a visit reads once.
        compiler.may_spill = level == Level::Sm80;
        for ranked in offers(settings, *sizes, level)? {
            ranked.iter().take(count).for_each(|(_, recipe)| compiler.check(recipe, level));
        }
    }
    Ok(())
}

#[test]
fn the_tiles_on_tensor_cores_compile() -> Result<()> {
    compile(&usual_problems()?[..3], 1)
}

#[test]
#[ignore = "compiles about 200 kernels"]
fn every_offer_on_tensor_cores_compiles() -> Result<()> {
    compile(&usual_problems()?, 4)
}
