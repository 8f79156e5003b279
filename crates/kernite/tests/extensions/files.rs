use kernite::{DType, Device, Matrix, Order, Result, Tensor, TensorDesc};
use testkit::{devices, fuzz};

use crate::assert_refused;

const BY_ROWS: [f32; 6] = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0];
const BY_COLUMNS: [f32; 6] = [1.0, 4.0, 2.0, 5.0, 3.0, 6.0];

fn counted(rows: i32, columns: i32, values: &[f32]) -> Vec<u8> {
    [rows, columns].map(i32::to_le_bytes).into_iter().chain(values.iter().map(|v| v.to_le_bytes())).flatten().collect()
}

fn npy(header: &str, payload: &[u8]) -> Vec<u8> {
    [b"\x93NUMPY\x01\x00".as_slice(), &(header.len() as u16).to_le_bytes(), header.as_bytes(), payload].concat()
}

#[test]
fn the_byte_format_is_column_major_unless_told_otherwise() -> Result<()> {
    for device in devices() {
        let matrix = Matrix::from_bytes(device, &counted(2, 3, &BY_COLUMNS))?;
        assert_eq!((matrix.rows(), matrix.columns(), matrix.to_vec::<f32>()?), (2, 3, BY_ROWS.into()));
        assert_eq!(matrix.to_bytes_in(Order::RowMajor)?, counted(2, 3, &BY_ROWS));
        let matrix = Matrix::from_bytes_in(device, &counted(2, 3, &BY_ROWS), Order::RowMajor)?;
        assert_eq!(matrix.to_bytes()?, counted(2, 3, &BY_COLUMNS));
        assert_eq!(Matrix::from_bytes(device, &counted(0, 7, &[]))?.columns(), 7);
    }
    Ok(())
}

#[test]
fn a_payload_must_fit_its_header() -> Result<()> {
    let read = |bytes: &[u8]| Matrix::from_bytes(&Device::open("cpu")?, bytes);
    assert_refused(read(&counted(2, 3, &BY_ROWS[1..])), "the payload has 20 bytes, but f32[2, 3] takes 24");
    assert_refused(read(&counted(1, 5, &BY_ROWS)), "the payload has 24 bytes");
    assert_refused(read(&counted(-2, -3, &BY_ROWS)), "the row count is -2");
    assert_refused(read(&counted(1 << 20, 1 << 20, &[])), "the payload has 0 bytes");
    assert_refused(read(&counted(i32::MAX, i32::MAX, &[])), "past the limit");
    assert_refused(read(&[1, 0, 0, 0, 1]), "5 bytes cannot hold");
    Ok(())
}

#[test]
fn npy_files_are_read_in_either_order_and_byte_order() -> Result<()> {
    let little = |values: [f32; 6]| values.map(f32::to_le_bytes).concat();
    let files = [
        npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }   \n", &little(BY_ROWS)),
        npy("{'descr': '<f4', 'fortran_order': True, 'shape': (2L, 3L), }\n", &little(BY_COLUMNS)),
        npy(r#"{"shape":(2,3,),"fortran_order":False,"descr":">f4"}"#, &BY_ROWS.map(f32::to_be_bytes).concat()),
    ];
    for file in files {
        let matrix = Matrix::from_npy(&Device::open("cpu")?, &file)?;
        assert_eq!((matrix.rows(), matrix.to_vec::<f32>()?), (2, BY_ROWS.into()));
    }
    Ok(())
}

#[test]
fn npy_files_are_written_in_either_order() -> Result<()> {
    let cpu = Device::open("cpu")?;
    let matrix = Matrix::from_slice(&cpu, 2, 3, &BY_ROWS.map(f64::from))?;
    for (order, flag, values) in [(Order::RowMajor, "False", BY_ROWS), (Order::ColumnMajor, "True", BY_COLUMNS)] {
        let header = format!("{{'descr': '<f8', 'fortran_order': {flag}, 'shape': (2, 3, )}}");
        let payload = values.map(|value| f64::from(value).to_le_bytes()).concat();
        assert_eq!(matrix.to_npy(order)?, npy(&format!("{header:117}\n"), &payload));
    }
    for sizes in [&[][..], &[0], &[2, 1, 3], &[3, 100_000]] {
        let desc = TensorDesc::new(DType::I64, sizes)?;
        let values = Vec::from_iter(7..7 + desc.len() as i64);
        let read = Tensor::from_npy(&cpu, &Tensor::from_slice(&cpu, &desc, &values)?.view().to_npy()?)?;
        assert_eq!((*read.desc(), read.to_vec()?), (desc, values));
    }
    Ok(())
}

#[test]
fn damaged_npy_files_are_refused() -> Result<()> {
    let cpu = Device::open("cpu")?;
    let read = |descr: &str, shape: &str, bytes: usize| {
        Matrix::from_npy(
            &cpu,
            &npy(&format!("{{'descr': {descr}, 'fortran_order': False, 'shape': {shape}}}"), &vec![0; bytes]),
        )
    };
    assert_refused(read("'<f4'", "(2, 3)", 23), "the payload has 23 bytes");
    assert_refused(read("'<f4'", "(2, 3)", 28), "the payload has 28 bytes");
    assert_refused(read("'<f4'", "(-2, -3)", 24), "shape is (-2, -3)");
    assert_refused(read("'<f4'", "(1000000, 1000000)", 0), "the payload has 0 bytes");
    assert_refused(read("'<f4'", "(6,)", 24), "2 axes");
    assert_refused(read("'<i4'", "(2, 3)", 24), "f32 or f64");
    assert_refused(read("'|O'", "(2, 3)", 24), "type is \"|O\"");
    assert_refused(read("[('a', '<f4')]", "(2, 3)", 24), "type is");

    let whole = Matrix::from_slice(&cpu, 2, 3, &BY_ROWS)?.to_npy(Order::RowMajor)?;
    assert!((0..whole.len()).all(|len| Matrix::from_npy(&cpu, &whole[..len]).is_err()));
    Ok(())
}

#[test]
fn fuzz_matrix_bytes() {
    let (cpu, whole) = (Device::open("cpu").unwrap(), counted(2, 3, &BY_COLUMNS));
    fuzz("matrix bytes", 20_000, |random| {
        let (bytes, order) = (random.damaged(&whole), random.pick(&[Order::ColumnMajor, Order::RowMajor]));
        let read = Matrix::from_bytes_in(&cpu, &bytes, order);
        read.map(|matrix| assert_eq!(matrix.to_bytes_in(order).unwrap(), bytes)).is_ok()
    });
}

#[test]
fn fuzz_npy() {
    let cpu = Device::open("cpu").unwrap();
    let files = [
        npy("{'descr': '<f4', 'fortran_order': False, 'shape': (2, 3), }   \n", &[7; 24]),
        npy("{'descr': '>i8', 'fortran_order': True, 'shape': (1, 3, 2), }\n", &[7; 48]),
        npy("{'descr': '|u1', 'fortran_order': True, 'shape': (0, 5, 2), }   \n", &[]),
    ];
    fuzz("npy", 20_000, |random| {
        let whole = random.pick(&files);
        let bytes = random.damaged(&whole);
        let Ok(tensor) = Tensor::from_npy(&cpu, &bytes) else { return false };
        let again = Tensor::from_npy(&cpu, &tensor.view().to_npy().unwrap()).unwrap();
        assert!(again.desc().sizes() == tensor.desc().sizes() && tensor.desc().span_bytes() < bytes.len());
        true
    });
}
