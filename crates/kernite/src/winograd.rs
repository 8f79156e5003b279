//! Winograd's transforms, derived from their interpolation points.
//!
//! `size = outputs + taps - 1` inputs `x` and a filter `w` give `outputs` sums in `size` multiplications:
//!
//! - `y = evaluation(size, outputs)ᵀ (evaluation(size, taps) w ⊙ interpolation(size) x)`
//! - `dw = evaluation(size, taps)ᵀ (evaluation(size, outputs) dy ⊙ interpolation(size) x)`
//!
//! The points come in pairs `p, -p`, so rows `2i` and `2i + 1` differ only in the signs of their odd columns. Then
//! comes 0 if the size is even, and last infinity.

pub(crate) const MAX_SIZE: usize = 8;

/// Zero outside its rows and columns.
pub(crate) type Matrix = [[f64; MAX_SIZE]; MAX_SIZE];

/// The finite point `index`. Rounding errors grow least when the points multiply to about 1.
const fn point(size: usize, index: usize) -> f64 {
    let pairs: &[f64] = match size {
        ..=2 => &[],
        3 | 4 => &[1.0],
        5 | 6 => &[0.625, 1.5],
        _ => &[1.0, 2.0, 0.5],
    };
    if index / 2 == pairs.len() {
        0.0
    } else if index.is_multiple_of(2) {
        pairs[index / 2]
    } else {
        -pairs[index / 2]
    }
}

/// `size` by `terms`: the values of a polynomial at the points, from its coefficients.
pub(crate) const fn evaluation(size: usize, terms: usize) -> Matrix {
    let mut matrix = [[0.0; MAX_SIZE]; MAX_SIZE];
    let mut entry = 0;
    while entry < (size - 1) * terms {
        let (row, column) = (entry / terms, entry % terms);
        matrix[row][column] = if column == 0 { 1.0 } else { matrix[row][column - 1] * point(size, row) };
        entry += 1;
    }
    matrix[size - 1][terms - 1] = 1.0;
    matrix
}

/// `size` by `size`: each row has the coefficients of the polynomial that is 1 at its point and 0 at the others.
pub(crate) const fn interpolation(size: usize) -> Matrix {
    let mut matrix = [[0.0; MAX_SIZE]; MAX_SIZE];
    let mut row = 0;
    while row < size {
        let (mut product, mut divisor, mut other) = ([0.0; MAX_SIZE], 1.0, 0);
        product[0] = 1.0;
        while other < size - 1 {
            if other != row {
                product = times_root(product, point(size, other));
                divisor *= if row < size - 1 { point(size, row) - point(size, other) } else { 1.0 };
            }
            other += 1;
        }
        let mut column = 0;
        while column < size {
            matrix[row][column] = product[column] / divisor;
            column += 1;
        }
        row += 1;
    }
    matrix
}

/// `polynomial * (x - root)`.
const fn times_root(polynomial: [f64; MAX_SIZE], root: f64) -> [f64; MAX_SIZE] {
    let (mut product, mut power) = ([0.0; MAX_SIZE], 0);
    while power < MAX_SIZE {
        product[power] = if power > 0 { polynomial[power - 1] } else { 0.0 } - root * polynomial[power];
        power += 1;
    }
    product
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_output_and_tap_meet_exactly_their_input() {
        for (size, taps) in (1..=MAX_SIZE).flat_map(|size| (1..=size).map(move |taps| (size, taps))) {
            let outputs = size + 1 - taps;
            let (y, w, x) = (evaluation(size, outputs), evaluation(size, taps), interpolation(size));
            for (output, tap) in (0..outputs).flat_map(|output| (0..taps).map(move |tap| (output, tap))) {
                let weights = (0..size).map(|input| (0..size).map(|i| y[i][output] * w[i][tap] * x[i][input]).sum());
                let right = (0..size).map(|input| f64::from(input == output + tap));
                assert!(weights.zip(right).all(|(got, right): (f64, _)| (got - right).abs() < 1e-13), "{size} {taps}");
            }
        }
    }
}
