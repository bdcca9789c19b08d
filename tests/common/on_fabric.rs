//! What the suites that run over every device and QP kind have in common.

/// Makes a test of each function, which is given the `FABRIC` of the module that uses this.
macro_rules! tests {
    ($attributes:tt $($module:ident::$test:ident)*) => {
        $(tests!(@one $attributes $module $test);)*
    };
    (@one [$(#[$attribute:meta])*] $module:ident $test:ident) => {
        #[test]
        $(#[$attribute])*
        fn $test() {
            crate::$module::$test(FABRIC);
        }
    };
}
