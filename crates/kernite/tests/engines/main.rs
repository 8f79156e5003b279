//! Every engine of every device against the naive reference. `docs/testing.md` lists the settings.

mod activation;
mod api;
mod attention;
mod batch_norm;
mod conv;
mod ctc;
mod dropout;
mod formulas;
mod gather;
mod layers;
mod lrn;
mod map;
mod matmul;
mod optimizer;
mod pointwise;
mod pool;
mod reduce;
mod rnn;
mod shapes;
mod softmax;
