use kernite::{DType, Device, Matrix, Order, Product, Result};
use testkit::{Array, Random, devices};

use crate::assert_refused;

fn upload(device: &Device, dtype: DType, array: &Array) -> Result<Matrix> {
    let [rows, columns] = array.sizes[..] else { unreachable!() };
    match dtype {
        DType::F64 => Matrix::from_slice(device, rows, columns, &array.values),
        _ => Matrix::from_slice(device, rows, columns, &Vec::from_iter(array.values.iter().map(|&value| value as f32))),
    }
}

fn download(matrix: &Matrix) -> Result<Vec<f64>> {
    matrix.to_vec().or_else(|_| Ok(matrix.to_vec::<f32>()?.into_iter().map(f64::from).collect()))
}

#[track_caller]
fn assert_near(name: &str, got: &Matrix, right: &Array) -> Result<()> {
    let bound = right.magnitude() * if got.desc().dtype() == DType::F64 { 1e-13 } else { 1e-5 };
    let is_near = download(got)?.iter().zip(&right.values).all(|(got, right)| (got - right).abs() <= bound);
    assert!(is_near && got.desc().sizes() == right.sizes, "{name} is wrong in {got:?}");
    Ok(())
}

fn transposed(array: &Array) -> Array {
    Array::from_fn(&[array.sizes[1], array.sizes[0]], |index| array.at(&[index[1], index[0]]))
}

/// Runs `test` on each device in both types, with a source of random matrices and their values.
fn on_each(test: impl Fn(&mut dyn FnMut(usize, usize) -> Result<(Matrix, Array)>) -> Result<()>) -> Result<()> {
    for (device, dtype) in devices().iter().flat_map(|device| [(device, DType::F32), (device, DType::F64)]) {
        let mut random = Random::new(8);
        test(&mut |rows, columns| {
            let array = Array::from_fn(&[rows, columns], |_| testkit::rounded(dtype, random.real(-2.0, 1.0)));
            Ok((upload(device, dtype, &array)?, array))
        })?;
    }
    Ok(())
}

#[test]
fn element_wise_operations_and_reductions_match_the_reference() -> Result<()> {
    on_each(|random| {
        let ((a, x), (b, y), (tall, u), (wide, v)) = (random(37, 21)?, random(37, 21)?, random(1, 37)?, random(1, 21)?);
        let (mut out, _) = random(37, 21)?;
        macro_rules! both {
            ($new:ident, $into:ident($($argument:expr)?) == $right:expr) => {
                assert_near(stringify!($new), &a.$new($($argument)?)?, &$right)?;
                a.$into($($argument,)? &mut out)?;
                assert_near(stringify!($into), &out, &$right)?;
            };
        }
        both!(copy, copy_into() == x);
        both!(scale, scale_into(-1.5) == x.map(|x| -1.5 * x));
        both!(add_scalar, add_scalar_into(0.3) == x.map(|x| x + 0.3));
        both!(add, add_into(&b) == x.zip(&y, |x, y| x + y));
        both!(subtract, subtract_into(&b) == x.zip(&y, |x, y| x - y));
        both!(multiply, multiply_into(&b) == x.zip(&y, |x, y| x * y));
        both!(scale_rows, scale_rows_into(&tall) == x.zip(&transposed(&u).broadcast(&x.sizes), |x, u| x * u));
        both!(scale_columns, scale_columns_into(&wide) == x.zip(&v.broadcast(&x.sizes), |x, v| x * v));
        assert_near("transpose", &a.transpose()?, &transposed(&x))?;
        out.clear()?;
        assert_near("clear", &out, &x.map(|_| 0.0))?;

        assert!((a.sum()? / x.values.iter().sum::<f64>() - 1.0).abs() < 1e-6);
        let at = |(row, column)| x.at(&[row, column]);
        let (least, greatest) = (at(a.argmin()?), at(a.argmax()?));
        assert!(x.values.iter().all(|value| (least..=greatest).contains(value)));
        Ok(())
    })
}

#[test]
fn products_match_the_reference() -> Result<()> {
    on_each(|random| {
        let (m, k, n) = (35, 70, 19);
        for (transpose_a, transpose_b) in [(false, false), (false, true), (true, false), (true, true)] {
            let mut operand = |rows, columns, transpose| match transpose {
                true => random(columns, rows).map(|(matrix, array)| (matrix, transposed(&array))),
                false => random(rows, columns),
            };
            let ((a, x), (b, y)) = (operand(m, k, transpose_a)?, operand(k, n, transpose_b)?);
            let right = Array::from_fn(&[m, n], |i| (0..k).map(|j| x.at(&[i[0], j]) * y.at(&[j, i[1]])).sum());
            let product = Product::new(&a, &b).transpose_a(transpose_a).transpose_b(transpose_b);
            assert_near("a new product", &product.compute()?, &right)?;
            let (mut c, z) = random(m, n)?;
            product.alpha(0.5).beta(-2.0).compute_into(&mut c)?;
            assert_near("a blended product", &c, &right.zip(&z, |right, z| 0.5 * right - 2.0 * z))?;
        }
        Ok(())
    })
}

fn matrix(rows: &[&[f32]]) -> Matrix {
    Matrix::from_rows(&Device::open("cpu").unwrap(), rows).unwrap()
}

#[test]
fn scaling_changes_the_result_and_not_the_source() -> Result<()> {
    let (source, mut result) = (matrix(&[&[1.0, 2.0]]), matrix(&[&[7.0, 7.0]]));
    source.scale_into(3.0, &mut result)?;
    assert_eq!((download(&source)?, download(&result)?), (vec![1.0, 2.0], vec![3.0, 6.0]));
    Ok(())
}

#[test]
fn a_product_replaces_the_old_result() -> Result<()> {
    let mut result = matrix(&[&[100.0, f32::NAN]]);
    matrix(&[&[2.0]]).product_into(&matrix(&[&[3.0, 4.0]]), &mut result)?;
    assert_eq!(download(&result)?, [6.0, 8.0]);
    Ok(())
}

#[test]
fn the_element_wise_product_does_not_scale_rows_even_across_layouts() -> Result<()> {
    let (a, b) = (matrix(&[&[1.0, 2.0], &[3.0, 4.0]]), matrix(&[&[5.0, 6.0], &[7.0, 8.0]]));
    let by_columns = Matrix::from_bytes_in(a.device(), &b.to_bytes()?, Order::ColumnMajor)?;
    assert_eq!(download(&a.multiply(&by_columns)?)?, [5.0, 12.0, 21.0, 32.0]);
    Ok(())
}

#[test]
fn sums_and_searches_keep_signs_and_take_the_first_of_equals() -> Result<()> {
    let a = Matrix::from_bytes(&Device::open("cpu")?, &matrix(&[&[0.0, 2.0, -9.0], &[2.0, -9.0, 1.0]]).to_bytes()?)?;
    assert_eq!((a.sum()?, a.argmax()?, a.argmin()?), (-13.0, (0, 1), (0, 2)));
    Ok(())
}

#[test]
fn shapes_and_types_are_checked_and_a_refusal_writes_nothing() -> Result<()> {
    let (a, row, mut out) =
        (matrix(&[&[1.0, 2.0], &[3.0, 4.0], &[5.0, 6.0]]), matrix(&[&[1.0, 2.0]]), matrix(&[&[9.0]]));
    assert_refused(a.add(&row), "the other matrix is 1 x 2; expected 3 x 2");
    assert_refused(a.scale_rows(&row), "factors is 1 x 2; expected 3 x 1");
    assert_refused(a.product(&a), "a has 2 columns, but b has 3 rows");
    assert_refused(a.add_scalar_into(1.0, &mut out), "the result is 1 x 1; expected 3 x 2");
    assert_refused(row.product_into(&a.transpose()?, &mut out), "the result is 1 x 1; expected 1 x 3");
    assert_refused(row.add(&Matrix::zeros(a.device(), DType::F64, 1, 2)?), "is f64; expected f32");
    assert_refused(Matrix::from_rows(a.device(), &[vec![1.0], vec![]]), "row 1 has 0 values");
    assert_refused(Matrix::zeros(a.device(), DType::I32, 1, 1), "f32 or f64");
    assert_eq!(download(&out)?, [9.0]);
    Ok(())
}

#[test]
fn empty_matrices_have_sums_and_products_but_no_maximum() -> Result<()> {
    let (none, mut c) = (matrix(&[&[]]), matrix(&[&[4.0]]));
    Product::new(&none, &none).transpose_b(true).beta(0.5).compute_into(&mut c)?;
    assert_eq!((none.sum()?, download(&c)?), (0.0, vec![2.0]));
    assert_refused(none.argmax(), "1 x 0");
    Ok(())
}
