//! The boilerplate that the x86 instruction sets share.

/// `is_present`, and `enabled`, which runs a closure with the features on.
macro_rules! features {
    ($($feature:tt),*) => {
        pub(super) fn is_present() -> bool {
            $(is_x86_feature_detected!($feature))&&*
        }

        // It is then compiled with its caller's module. All kernels in this one would be one core's work.
        #[inline]
        $(#[target_feature(enable = $feature)])*
        fn with_features<R>(body: impl FnOnce() -> R) -> R {
            body()
        }

        #[inline(always)]
        fn enabled<R>(body: impl FnOnce() -> R) -> R {
            // SAFETY: this module's types are only reached through a detected `Isa`.
            unsafe { with_features(body) }
        }
    };
}

/// Rounds to nearest, and raises no exception.
pub(super) const NEAREST: i32 = std::arch::x86_64::_MM_FROUND_TO_NEAREST_INT | std::arch::x86_64::_MM_FROUND_NO_EXC;

pub(super) use features;
