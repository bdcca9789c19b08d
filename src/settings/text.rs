//! Values as an operator writes them. The command compiles this file too, so that a flag and its
//! variable take the same text.

use std::time::Duration;

/// Reads a number of bytes such as `32`, `4KiB` or `1MB`.
pub fn parse_bytes(text: &str) -> Result<usize, &'static str> {
    let digits = text.find(|c: char| !c.is_ascii_digit()).unwrap_or(text.len());
    let (number, unit) = text.split_at(digits);
    let scale = match unit.trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => Some(1),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        "kb" => Some(1_000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        _ => None,
    };
    let Some(scale) = scale.filter(|_| !number.is_empty()) else {
        return Err("expected a whole number of bytes, such as 32, 4KiB or 1MiB");
    };
    let bytes = number.parse().ok().and_then(|number: usize| number.checked_mul(scale));
    bytes.ok_or("the number is too large")
}

/// Reads a time such as `500ms` or `2s`.
pub fn parse_duration(text: &str) -> Result<Duration, &'static str> {
    let duration = humantime::parse_duration(text).ok().filter(|duration| !duration.is_zero());
    duration.ok_or("expected a time above zero with its unit, such as 500ms, 2s or 1m")
}

/// Reads an RDMA device's `NAME[:PORT]`.
pub fn parse_device(text: &str) -> Result<(String, Option<u8>), &'static str> {
    let (name, port) = text.split_once(':').map_or((text, None), |(name, port)| (name, Some(port)));
    match port.map(str::parse).transpose() {
        Ok(port) if !name.is_empty() && port != Some(0) => Ok((name.into(), port)),
        _ => Err("expected a name and perhaps a port from 1 to 255, such as mlx5_0 or mlx5_0:1"),
    }
}
