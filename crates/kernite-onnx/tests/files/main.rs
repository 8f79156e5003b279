//! Files as exporters write them and as they get damaged, and single operators in their rarer forms.

mod bad_files;
mod fuzz;
mod notation;
mod operators;
mod reader;
