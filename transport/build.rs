//! With the feature `rdma-sys`, fails the build unless `verbs::abi` agrees with the installed
//! headers. The C compiler is the judge, since that crate writes several structures by hand.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "rdma-sys")]
    headers::check();
}

#[cfg(feature = "rdma-sys")]
#[path = "src/verbs/abi/mod.rs"]
#[allow(dead_code, unused_imports)]
mod abi;

#[cfg(feature = "rdma-sys")]
mod headers {
    use std::{env, fs, path::PathBuf};

    /// Three structures are declared in part: two by their start, and one by its end.
    const PRELUDE: &str = "
        #include <stddef.h>
        #include <infiniband/verbs.h>
        #include <rdma/rdma_cma.h>

        #define SKIPPED(T) _Generic((T *)0, \
            struct verbs_context *: offsetof(struct verbs_context, open_qp), \
            default: 0)
        #define SIZE(T) _Generic((T *)0, \
            struct ibv_port_attr *: offsetof(struct ibv_port_attr, port_cap_flags2) + 4, \
            struct rdma_cm_id *: offsetof(struct rdma_cm_id, channel), \
            default: sizeof(T) - SKIPPED(T))
        #define OFFSET(T, member) (offsetof(T, member) - SKIPPED(T))
        #define MEMBER_TYPE(T, member) __typeof__(((T *)0)->member)
        #define MEMBER_SIZE(T, member) sizeof(((T *)0)->member)
    ";

    pub fn check() {
        if env::var_os("HOST") != env::var_os("TARGET") {
            // The facts in this program are the host's.
            println!("cargo::warning=cross-compiling, so verbs structures are not checked");
            return;
        }
        let claims: String = super::abi::facts()
            .map(|(what, value)| {
                format!("_Static_assert({what} == {value}, \"verbs::abi: {what} is {value}\");\n")
            })
            .collect();
        let file = PathBuf::from(env::var_os("OUT_DIR").expect("set by cargo")).join("abi.c");
        fs::write(&file, format!("{PRELUDE}\n{claims}")).expect("OUT_DIR is writable");
        cc::Build::new().file(file).compile_intermediates();
    }
}
