//! Sessions, on graphs that the tests write.

mod builder;
mod calls;
mod fusion;
mod patterns;
