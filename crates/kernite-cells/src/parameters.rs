//! Declaring a model's settings with their defaults and ranges.

/// Defines settings with public fields, each with a default that a file may leave out.
macro_rules! settings {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident: $type:ty = $default:expr,)+ }) => {
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, serde::Serialize, serde::Deserialize)]
        #[serde(default, deny_unknown_fields)]
        #[non_exhaustive]
        pub struct $name {
            $($(#[$field_doc])* pub $field: $type,)+
        }

        impl Default for $name {
            fn default() -> Self {
                Self { $($field: $default,)+ }
            }
        }
    };
}

/// As `settings!`, for numbers that each have a range, which `check` enforces.
macro_rules! constants {
    ($(#[$doc:meta])* $name:ident { $($(#[$field_doc:meta])* $field:ident = $default:expr, $range:expr;)+ }) => {
        $crate::parameters::settings!($(#[$doc])* $name { $($(#[$field_doc])* $field: f64 = $default,)+ });

        impl $name {
            pub(crate) fn check(&self) -> $crate::error::Result {
                $($crate::error::within(stringify!($field), self.$field, $range)?;)+
                Ok(())
            }
        }
    };
}

pub(crate) use {constants, settings};

/// Wide enough for any model, and narrow enough that f32 holds its products.
pub(crate) const ANY: std::ops::RangeInclusive<f64> = -1e6..=1e6;
pub(crate) const POSITIVE: std::ops::RangeInclusive<f64> = 1e-6..=1e6;
