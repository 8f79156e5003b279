//! What an H100 would choose for matrix products, and that it compiles.

use super::wgmma::with_wgmma;
use crate::gpu::capabilities::Level;
use crate::gpu::engines::compile_tests::Compiler;
use crate::gpu::launch::KernelLaunch;
use crate::gpu::recipe::Recipe;
use crate::op::MatMul;
use crate::{DType, Result, TensorDesc};

fn product(dtype: DType, [m, n, k]: [usize; 3], are_transposed: [bool; 2]) -> Result<MatMul> {
    let matrix = |rows, columns, is_transposed| match is_transposed {
        true => TensorDesc::new(dtype, &[columns, rows])?.permute(&[1, 0]),
        false => TensorDesc::new(dtype, &[rows, columns]),
    };
    MatMul::new(&matrix(m, k, are_transposed[0])?, &matrix(k, n, are_transposed[1])?)
}

#[test]
fn a_few_rows_or_columns_read_the_wide_matrix_in_place() -> Result<()> {
    let mut compiler = Compiler::new();
    let cases = [(DType::F32, [1, 4096, 4096]), (DType::BF16, [2, 50_257, 767]), (DType::F32, [4096, 5, 4096])];
    for ((dtype, sizes), is_transposed) in cases.into_iter().flat_map(|case| [(case, false), (case, true)]) {
        let (name, recipe) = Compiler::ranked(&product(dtype, sizes, [is_transposed; 2])?, Level::Sm90).remove(0);
        assert!(name.starts_with("few-rows"), "{sizes:?} gets {name}");
        compiler.check(&recipe, Level::Sm90);
    }
    Ok(())
}

#[test]
fn tensor_cores_take_either_operand_transposed() -> Result<()> {
    let mut compiler = Compiler::new();
    for (dtype, are_transposed) in [(DType::F16, [true, false]), (DType::BF16, [true; 2]), (DType::F32, [true; 2])] {
        let operation = product(dtype, [4096; 3], are_transposed)?.allow_tf32(true);
        let (name, recipe) = Compiler::ranked(&operation, Level::Sm90).remove(0);
        assert!(name.starts_with("wgmma"), "{dtype} with {are_transposed:?} gets {name}");
        compiler.check(&recipe, Level::Sm90);
    }
    Ok(())
}

#[test]
fn one_kernel_can_hold_products_of_several_shapes() {
    let text = "KERNEL {
      f32 scores[44], sums[32];
      u32 weights[4];
      clear<44>(scores), begin_products();
      wgmma<88>(scores, operand<128>(0), operand<128>(8192), false);
      commit_products(), await_products<0>(), pin<44>(scores);
      EACH(i, 4) weights[i] = bits_of_float(scores[i]);
      clear<32>(sums), begin_products();
      wgmma<64, false, true>(sums, weights, operand<128>(16384));
      commit_products(), await_products<0>(), pin<32>(sums);
      EACH(i, 32) out[i * 128 + THREAD_ID] = sums[i];
      EACH(i, 44) out[(32 + i) * 128 + THREAD_ID] = scores[i];
    }";
    let launch = KernelLaunch::new("two_shapes", text, DType::F32).output("out", DType::F32, 0).grid(1, 128);
    Compiler::new().check(&Recipe::single(with_wgmma(launch, DType::BF16, &[88, 64]), 0.0), Level::Sm90);
}
