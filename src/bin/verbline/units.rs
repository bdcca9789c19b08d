//! Quantities as people write and read them.

#[path = "../../settings/text.rs"]
mod text;

pub use text::{parse_bytes, parse_device, parse_duration};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
const GIB: usize = 1 << 30;

/// An exact size, in the largest unit that divides it.
pub fn bytes(size: usize) -> String {
    let mut units = [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")].into_iter();
    let fitting = units.find(|&(scale, _)| size > 0 && size.is_multiple_of(scale));
    let (scale, unit) = fitting.unwrap_or((1, "B"));
    format!("{} {unit}", size / scale)
}

pub fn nanoseconds(value: u64) -> String {
    rounded(value as f64, 1000.0, &["ns", "µs", "ms", "s"])
}

pub fn per_second(value: f64) -> String {
    rounded(value, 1000.0, &["/s", "k/s", "M/s", "G/s"])
}

pub fn bytes_per_second(value: f64) -> String {
    rounded(value, 1024.0, &["B/s", "KiB/s", "MiB/s", "GiB/s"])
}

/// About three digits, in the largest unit that leaves one before the point.
fn rounded(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut unit = 0;
    while value >= step && unit + 1 < units.len() {
        value /= step;
        unit += 1;
    }
    let decimals = match value {
        _ if unit == 0 => 0,
        ..10.0 => 2,
        ..100.0 => 1,
        _ => 0,
    };
    format!("{value:.decimals$} {}", units[unit])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_take_binary_and_decimal_units() {
        let sizes = ["0", "32B", "4k", "4KiB", "4kB", "1 MiB"].map(|s| parse_bytes(s).unwrap());
        assert_eq!(sizes, [0, 32, 4096, 4096, 4000, 1 << 20]);
    }

    #[test]
    fn malformed_and_overflowing_sizes_are_refused() {
        for text in ["", "KiB", "-1", "1.5M", "3 apples", "99999999999999999999", "99999999999G"] {
            assert!(parse_bytes(text).is_err(), "{text}");
        }
    }

    #[test]
    fn sizes_are_shown_exactly_and_measurements_to_three_digits() {
        assert_eq!([0, 1025, 4096, 1 << 20].map(bytes), ["0 B", "1025 B", "4 KiB", "1 MiB"]);
        assert_eq!([95, 1_234, 56_780_000].map(nanoseconds), ["95 ns", "1.23 µs", "56.8 ms"]);
        assert_eq!(per_second(123.4e6), "123 M/s");
        assert_eq!(bytes_per_second(1.5 * GIB as f64), "1.50 GiB/s");
    }
}
