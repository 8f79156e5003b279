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
mod grid_sample;
mod layers;
mod lrn;
mod map;
mod matmul;
mod norm;
mod optimizer;
mod pointwise;
mod pool;
mod reduce;
mod resize;
mod rnn;
mod shapes;
mod softmax;
