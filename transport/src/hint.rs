//! Telling the compiler which way the data path goes.

/// Returns `value`, and marks its branch as rare.
///
/// The compiler takes each check for a toss-up, so after a dozen it believes that the data path
/// hardly ever runs, and stops inlining into it and keeping its values in registers.
#[inline(always)]
pub fn unusually<T>(value: T) -> T {
    std::hint::cold_path();
    value
}

/// Returns `condition`, which is expected to hold.
#[inline(always)]
pub fn usually(condition: bool) -> bool {
    if condition { true } else { unusually(false) }
}

/// Returns `condition`, which is not expected to hold.
#[inline(always)]
pub fn rarely(condition: bool) -> bool {
    if condition { unusually(true) } else { false }
}
