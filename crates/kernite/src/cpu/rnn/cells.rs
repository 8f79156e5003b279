//! What follows a step's product, for some units of one example.

use crate::cpu::math::{maximum, sigmoid, tanh};
use crate::cpu::simd::{Stored, Vector, vectorized};
use crate::op::RnnCell;
use crate::op::rnn::Stage;

/// Pointers to the first of `units` in each row that a stage may use. Gates are `hidden` apart, but in `sums`.
#[derive(Clone, Copy)]
pub(super) struct Site<T> {
    pub units: usize,
    pub hidden: usize,
    pub sums: *mut T,
    pub sum_pitch: usize,
    pub gates: *mut T,
    /// The hidden state before the step.
    pub previous: *mut T,
    /// The saved row of that name.
    pub cells: *mut T,
    /// An LSTM's cell state as the steps go by, or its gradient.
    pub carried: *mut T,
}

/// Runs the body for each vector of a site's units, with `get!(row)` and `set!(row, value)` for its lanes.
macro_rules! each_vector {
    ($V:ty, $site:expr, $get:ident, $set:ident, $body:block) => {
        for at in (0..$site.units).step_by(<$V>::LANES) {
            let count = <$V>::LANES.min($site.units - at);
            macro_rules! $get {
                ($row:expr) => {
                    <<$V>::Real as Stored>::load_first::<$V>($row.add(at).cast_const(), count)
                };
            }
            macro_rules! $set {
                ($row:expr, $value:expr) => {
                    <<$V>::Real as Stored>::store_first::<$V>($value, $row.add(at), count)
                };
            }
            $body
        }
    };
}

/// Writes the stage's result to `out`. `biases` has the two biases' sum for each gate, and after them the state's own.
///
/// # Safety
/// The rows that the stage uses are valid for the site's units, and no other thread writes those. `cells` is used only
/// if it `saves`.
pub(super) unsafe fn forward<V: Vector>(
    stage: Stage,
    site: &Site<V::Real>,
    biases: *mut V::Real,
    out: *mut V::Real,
    saves: bool,
) {
    let Site { hidden, sums, sum_pitch, gates, previous, cells, carried, .. } = *site;
    let [gates, biases] = [gates, biases].map(|row| [0, 1, 2, 3, 4, 5].map(|gate| row.wrapping_add(gate * hidden)));
    let sums = [0, 1, 2, 3].map(|gate| sums.wrapping_add(gate * sum_pitch));
    // SAFETY: each arm stays within the units, and within the gates that its cell has.
    vectorized!(V, unsafe {
        match stage {
            Stage::Cell(cell @ (RnnCell::Relu | RnnCell::Tanh)) => each_vector!(V, site, get, set, {
                let sum = get!(gates[0]) + get!(biases[0]) + get!(sums[0]);
                let h = if cell == RnnCell::Relu { maximum(sum, V::zero()) } else { tanh(sum) };
                set!(out, h);
                if saves {
                    set!(gates[0], h);
                }
            }),
            Stage::Cell(RnnCell::Lstm) => each_vector!(V, site, get, set, {
                let i = sigmoid(get!(gates[0]) + get!(biases[0]) + get!(sums[0]));
                let f = sigmoid(get!(gates[1]) + get!(biases[1]) + get!(sums[1]));
                let g = tanh(get!(gates[2]) + get!(biases[2]) + get!(sums[2]));
                let o = sigmoid(get!(gates[3]) + get!(biases[3]) + get!(sums[3]));
                let before = get!(carried);
                let c = f.mul_add(before, i * g);
                set!(carried, c);
                set!(out, o * tanh(c));
                if saves {
                    set!(cells, before);
                    for (row, gate) in gates.into_iter().zip([i, f, g, o]) {
                        set!(row, gate);
                    }
                }
            }),
            Stage::Cell(RnnCell::Gru) => each_vector!(V, site, get, set, {
                let r = sigmoid(get!(gates[0]) + get!(biases[0]) + get!(sums[0]));
                let z = sigmoid(get!(gates[1]) + get!(biases[1]) + get!(sums[1]));
                let recalled = get!(sums[2]) + get!(biases[5]);
                let n = tanh(r.mul_add(recalled, get!(gates[2]) + get!(biases[2])));
                set!(out, z.mul_add(get!(previous) - n, n));
                if saves {
                    set!(cells, recalled);
                    for (row, gate) in gates.into_iter().zip([r, z, n]) {
                        set!(row, gate);
                    }
                }
            }),
            Stage::Reset => each_vector!(V, site, get, set, {
                set!(out, sigmoid(get!(gates[0]) + get!(biases[0]) + get!(sums[0])) * get!(previous));
                set!(gates[1], sigmoid(get!(gates[1]) + get!(biases[1]) + get!(sums[1])));
            }),
            Stage::Cell(RnnCell::GruResetFirst) => each_vector!(V, site, get, set, {
                let n = tanh(get!(gates[2]) + get!(biases[2]) + get!(sums[0]));
                set!(out, get!(gates[1]).mul_add(get!(previous) - n, n));
            }),
            Stage::Output => each_vector!(V, site, get, set, { set!(out, get!(sums[0])) }),
        }
    })
}

/// Adds to the sums the gradient that `bypass` carried around the product, and `dy`, and clears `bypass`. With no `dy`
/// the steps are over, and the total goes to `bypass`.
///
/// # Safety
/// The rows have the site's units, and no other thread uses those.
pub(super) unsafe fn gather<V: Vector>(site: &Site<V::Real>, bypass: *mut V::Real, dy: Option<*mut V::Real>) {
    let sums = site.sums;
    // SAFETY: it stays within the units.
    vectorized!(V, unsafe {
        each_vector!(V, site, get, set, {
            let total = get!(sums) + get!(bypass);
            set!(bypass, if dy.is_some() { V::zero() } else { total });
            if let Some(dy) = dy {
                set!(sums, total + get!(dy));
            }
        })
    })
}

/// From the gradient of the stage's result, in `sums`, gives that of the input's products and of the state's.
///
/// # Safety
/// As for [`forward`]. Only a GRU uses `bypass` and the second of `gradients`.
pub(super) unsafe fn backward<V: Vector>(
    stage: Stage,
    site: &Site<V::Real>,
    bypass: *mut V::Real,
    gradients: [*mut V::Real; 2],
) {
    let Site { hidden, sums, gates, previous, cells, carried, .. } = *site;
    let rows = [gates, gradients[0], gradients[1]];
    let [gates, of_input, of_state] = rows.map(|row| [0, 1, 2, 3].map(|gate| row.wrapping_add(gate * hidden)));
    // SAFETY: each arm stays within the units, and within the gates that its cell has.
    vectorized!(V, unsafe {
        let one = V::of(1.0);
        match stage {
            Stage::Cell(cell @ (RnnCell::Relu | RnnCell::Tanh)) => each_vector!(V, site, get, set, {
                let (h, dh) = (get!(gates[0]), get!(sums));
                let is_relu = cell == RnnCell::Relu;
                set!(of_input[0], if is_relu { V::select(h.le(V::zero()), V::zero(), dh) } else { dh * (one - h * h) });
            }),
            Stage::Cell(RnnCell::Lstm) => each_vector!(V, site, get, set, {
                let [i, f, g, o] = [get!(gates[0]), get!(gates[1]), get!(gates[2]), get!(gates[3])];
                let (before, dh) = (get!(cells), get!(sums));
                let squashed = tanh(f.mul_add(before, i * g));
                let dc = (dh * o).mul_add(one - squashed * squashed, get!(carried));
                set!(carried, dc * f);
                set!(of_input[0], dc * g * i * (one - i));
                set!(of_input[1], dc * before * f * (one - f));
                set!(of_input[2], dc * i * (one - g * g));
                set!(of_input[3], dh * squashed * o * (one - o));
            }),
            Stage::Cell(RnnCell::Gru) => each_vector!(V, site, get, set, {
                let [r, z, n, dh] = [get!(gates[0]), get!(gates[1]), get!(gates[2]), get!(sums)];
                let dn = dh * (one - z) * (one - n * n);
                let (dr, dz) = (dn * get!(cells) * r * (one - r), dh * (get!(previous) - n) * z * (one - z));
                set!(bypass, dh * z);
                for (rows, dn) in [(of_input, dn), (of_state, dn * r)] {
                    set!(rows[0], dr);
                    set!(rows[1], dz);
                    set!(rows[2], dn);
                }
            }),
            Stage::Output => each_vector!(V, site, get, set, { set!(of_input[0], get!(sums)) }),
            Stage::Reset | Stage::Cell(RnnCell::GruResetFirst) => unreachable!("that cell is for inference only"),
        }
    })
}
