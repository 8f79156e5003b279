//! Picking rows by index.

use kernite::op::Gather;
use kernite::{DType, TensorDesc};
use testkit::{Accuracy, Array, DTYPES, check, reference, rounded};

use crate::shapes;

#[test]
fn rows() {
    check("gather", 60, |trial| {
        let from = trial.random.pick(&DTYPES);
        let to = if trial.random.chance(0.4) { from } else { trial.random.pick(&DTYPES) };
        let (index_type, mut sizes) =
            (trial.random.pick(&[DType::I32, DType::I64]), shapes::any(&mut trial.random, 1..=4));
        let table = trial.input_from("table", from, &sizes, |random| rounded(DType::F32, random.real(-20.0, 280.0)))?;
        let (rows, count) = (sizes[0] as f64, trial.random.size(1..=(2 * sizes[0]).min(200)));
        let indices = trial.input_from("indices", index_type, &[count], |random| random.real(-0.8, rows - 0.2))?;
        let first = trial.random.chance(0.5).then(|| trial.random.size(0..=4) as f64 - 1.0);
        let one = TensorDesc::new(index_type, &[1])?;
        let start = first.map(|first| trial.given("start", &one, &Array::filled(&[1], first)));
        sizes[0] = trial.random.size(1..=count + 1);
        let out = trial.output("out", to, &sizes)?;
        let pick =
            |row: usize| indices.values.values.get(row.checked_add_signed(first.unwrap_or(0.0) as isize)?).copied();
        let picks: Vec<_> = (0..sizes[0]).map(pick).collect();
        trial.expect(&out, &reference::gather(&table.values, &picks), Accuracy::EXACT);
        let operation = Gather::new(&table.desc, &indices.desc, &out.desc)?;
        trial.run(&if start.is_some() { operation.with_start()? } else { operation }, |plan, on| {
            plan.run_with(
                on.launch(),
                on.read(&table),
                on.read(&indices),
                start.as_ref().map(|it| on.read(it)),
                on.write(&out),
            )
        });
        Ok(())
    });
}
