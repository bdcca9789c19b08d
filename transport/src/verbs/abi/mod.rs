//! The C structures and constants of libibverbs and librdmacm, under their C names.
//!
//! Enumerations are plain integers, because newer libraries add values. Every declaration also
//! states its layout as [`Fact`]s, which the feature `rdma-sys` checks against the installed
//! headers at build time; the build script includes this module, so it uses nothing but `libc`.

#![allow(non_camel_case_types, missing_docs)]

/// A C constant expression, and the value that these declarations take it to have.
pub type Fact = (&'static str, i64);

/// All that these declarations assume about the C headers.
pub fn facts() -> impl Iterator<Item = &'static Fact> {
    [attributes::FACTS, cm::FACTS, constants::FACTS, objects::FACTS, work::FACTS]
        .into_iter()
        .flatten()
        .copied()
        .flatten()
}

macro_rules! or_else {
    (, $default:expr) => {
        $default
    };
    ($given:expr, $default:expr) => {
        $given
    };
}

/// Declares C structures and unions that default to zero. `as "..."` spells a type or member
/// that has another name, or none, in C.
macro_rules! structures {
    ($(
        $(#[$meta:meta])*
        $kind:ident $name:ident $(as $c_type:literal)? {
            $($(#[$field_meta:meta])* $field:ident $(as $c_field:literal)?: $type:ty,)*
        }
    )*) => {
        $(
            $(#[$meta])*
            #[repr(C)]
            #[derive(Clone, Copy)]
            pub $kind $name {
                $($(#[$field_meta])* pub $field: $type,)*
            }

            impl Default for $name {
                #[inline]
                fn default() -> Self {
                    // SAFETY: members are integers, raw pointers and optional function pointers,
                    // or are made of them, and zero is a value of each.
                    unsafe { std::mem::zeroed() }
                }
            }

            impl $name {
                const FACTS: &[super::Fact] = structures!(
                    @facts $name,
                    or_else!($($c_type)?, concat!("struct ", stringify!($name))),
                    $($field: $type = or_else!($($c_field)?, stringify!($field)),)*
                );
            }
        )*

        pub(super) const FACTS: &[&[super::Fact]] = &[$($name::FACTS),*];
    };
    (@facts $name:ident, $c_type:expr, $($field:ident: $type:ty = $c_field:expr,)*) => {
        &[
            (concat!("SIZE(", $c_type, ")"), size_of::<$name>() as i64),
            $(
                (
                    concat!("OFFSET(", $c_type, ", ", $c_field, ")"),
                    std::mem::offset_of!($name, $field) as i64,
                ),
                (
                    concat!("MEMBER_SIZE(", $c_type, ", ", $c_field, ")"),
                    size_of::<$type>() as i64,
                ),
            )*
        ]
    };
}

macro_rules! constants {
    ($($type:ty { $($name:ident = $value:expr,)* })*) => {
        $($(pub const $name: $type = $value;)*)*

        pub(super) const FACTS: &[&[super::Fact]] =
            &[$(&[$((stringify!($name), $name as i64)),*]),*];
    };
}

mod attributes;
mod cm;
mod constants;
mod objects;
mod work;

pub use attributes::*;
pub use cm::*;
pub use constants::*;
pub use objects::*;
pub use work::*;
