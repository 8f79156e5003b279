//! The portable attention kernels compile as CUDA, and a new length needs no new one.

use super::super::compile_tests::Compiler;
use crate::gpu::capabilities::Level;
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
    let split = |operation| {
        let mut ranked = Compiler::ranked(&operation, level).into_iter();
        ranked.find(|(engine, _)| engine.starts_with("attention-split") || engine == "attention").unwrap()
    };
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
