//! The boilerplate of wrapping intrinsics.

/// Methods that are each an expression of intrinsics. Those that touch memory say `unsafe`.
macro_rules! intrinsics {
    ($($($keyword:ident)+ ($($parameters:tt)*) $(-> $result:ty)? = $body:expr;)*) => {$(
        #[inline(always)]
        #[allow(unused_unsafe)]
        $($keyword)+ ($($parameters)*) $(-> $result)? {
            // SAFETY: these types are only reached through a detected `Isa`, so the processor has the instruction. One
            // that touches memory takes just the lanes that `Vector`'s contract makes valid.
            unsafe { $body }
        }
    )*};
}

/// A vector type with its operators.
macro_rules! register {
    ($name:ident($register:ty): $add:ident, $sub:ident, $mul:ident, $div:ident) => {
        #[derive(Clone, Copy)]
        pub(in crate::cpu) struct $name($register);

        register!(@operator $name, Add, add, $add);
        register!(@operator $name, Sub, sub, $sub);
        register!(@operator $name, Mul, mul, $mul);
        register!(@operator $name, Div, div, $div);

        impl std::ops::Neg for $name {
            type Output = Self;
            intrinsics!(fn neg(self) -> Self = self.xor_bits(Self::splat(-0.0)););
        }
    };
    (@operator $name:ident, $trait:ident, $method:ident, $intrinsic:ident) => {
        impl std::ops::$trait for $name {
            type Output = Self;
            intrinsics!(fn $method(self, other: Self) -> Self = Self($intrinsic(self.0, other.0)););
        }
    };
}

pub(super) use {intrinsics, register};
