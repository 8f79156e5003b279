//! Matrix products.

use super::Table;
use crate::error::{Result, ensure};
use crate::trace::{Call, Symbol, Tracer};

pub(super) const OPERATORS: Table =
    &[("MatMul", |t, call| Ok(vec![t.matmul(call.input(0)?, call.input(1)?)?])), ("Gemm", gemm)];

fn gemm(t: &mut Tracer<'_>, call: &Call<'_>) -> Result<Vec<Symbol>> {
    let [a, b] = call.alike()?;
    ensure!(b.rank() == 2, "the second operand is {b}; expected a matrix");
    let facing = |x: Symbol, name| {
        if call.flag(name, false)? && x.rank() > 1 { x.transposed(x.rank() - 2, x.rank() - 1) } else { Ok(x) }
    };
    let product = t.matmul(facing(a, "transA")?, facing(b, "transB")?)?;
    let (product, beta) = (t.scaled(product, call.float("alpha")?.unwrap_or(1.0))?, call.float("beta")?.unwrap_or(1.0));
    let Some(c) = call.optional(2).filter(|_| beta != 0.0) else { return Ok(vec![product]) };
    let c = t.scaled(c.broadcast_to(product.sizes())?, beta)?;
    Ok(vec![t.add(product, c)?])
}
