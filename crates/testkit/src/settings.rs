//! The `KERNITE_TEST_` variables.

use std::str::FromStr;

pub(crate) fn setting<T: FromStr>(name: &str) -> Option<T> {
    let text = std::env::var(format!("KERNITE_TEST_{name}")).ok().filter(|text| !text.is_empty())?;
    Some(text.parse().unwrap_or_else(|_| panic!("KERNITE_TEST_{name} is {text:?}; expected a whole number")))
}
