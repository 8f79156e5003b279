//! A naive f64 reference for every operation, and the fixtures that tests share.
