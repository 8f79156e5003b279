//! What an H100 would choose for recurrent networks and CTC, and that it compiles.

use crate::gpu::capabilities::Level;
use crate::gpu::engines::compile_tests::Compiler;
use crate::op::{Ctc, Rnn, RnnCell, RnnDirection};
use crate::{DType, Result, TensorDesc};

#[test]
fn the_matrix_stays_on_the_chip_where_it_fits() -> Result<()> {
    for (cell, batch, hidden, tf32, level, engine) in [
        (RnnCell::Gru, 1, 128, false, Level::Sm90, "rnn-persistent"),
        (RnnCell::Lstm, 1, 256, true, Level::Sm90, "rnn-cluster"),
        (RnnCell::Lstm, 1, 256, true, Level::Sm80, "rnn-cooperative"),
        (RnnCell::Lstm, 64, 512, true, Level::Sm90, "rnn-cooperative"),
        (RnnCell::Tanh, 128, 1024, true, Level::Sm90, "rnn-cooperative"),
        (RnnCell::Tanh, 128, 1024, false, Level::Sm90, "rnn-stepped"),
        (RnnCell::Lstm, 64, 4096, true, Level::Sm90, "rnn-stepped"),
    ] {
        let x = TensorDesc::new(DType::F32, &[100, batch, hidden])?;
        let ranked = Compiler::ranked(&Rnn::new(cell, hidden, hidden).allow_tf32(tf32).inference(&x)?, level);
        assert_eq!(ranked[0].0, engine, "{cell:?} of {hidden} on {batch}");
        assert!(ranked[0].1.launches().count() < 16, "the steps are a loop");
    }
    Ok(())
}

#[test]
fn recurrent_kernels_compile() -> Result<()> {
    let (mut compiler, lengths) = (Compiler::new(), TensorDesc::new(DType::I32, &[16])?);
    let mut check = |ranked: Vec<(String, crate::gpu::recipe::Recipe)>| {
        for (_, mut recipe) in ranked {
            // The products and copies have tests of their own.
            recipe.pack.launches.clear();
            recipe.run.launches.retain(|launch| launch.name.starts_with("rnn") || launch.name.starts_with("ctc"));
            compiler.check(&recipe, Level::Sm90);
        }
    };
    let x = TensorDesc::new(DType::F32, &[50, 16, 40])?;
    check(Compiler::ranked(&Rnn::new(RnnCell::Gru, 40, 128).inference(&x)?, Level::Sm90));
    check(Compiler::ranked(&Rnn::new(RnnCell::GruResetFirst, 40, 128).inference(&x)?, Level::Sm90));
    let stacked = Rnn::new(RnnCell::Lstm, 40, 128).layers(2).direction(RnnDirection::Both).dropout(0.5);
    for (rnn, x) in [
        (stacked.packed(&lengths, 50), TensorDesc::new(DType::F16, &[400, 40])?),
        (Rnn::new(RnnCell::Lstm, 40, 640).projection(320).allow_tf32(true), x),
        (Rnn::new(RnnCell::Gru, 40, 100).lengths(&lengths), x.with_dtype(DType::F64)),
    ] {
        let training = rnn.training(&x)?;
        check(Compiler::ranked(&training, Level::Sm90));
        check(Compiler::ranked(&rnn.backward_data(&x, training.output())?, Level::Sm90));
    }
    let labels = TensorDesc::new(DType::I32, &[16, 20])?;
    check(Compiler::ranked(&Ctc::new().loss(&x, &lengths, &labels, &lengths)?.with_gradient(&x)?, Level::Sm90));
    Ok(())
}
