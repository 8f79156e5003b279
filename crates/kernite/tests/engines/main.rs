//! Every engine of every device against the naive reference. `testkit` lists the settings.

mod conv;
mod layers;
mod matmul;
