//! Keys and values that travel beside a request.

use std::fmt;

/// Keys and values that travel beside a request, such as a trace id. Keys may repeat, and keep
/// their order.
///
/// A request is refused if they take more than [`MAX_LEN`](Self::MAX_LEN).
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Metadata(pub(crate) Vec<u8>);

impl Metadata {
    /// The most bytes of keys and values, counting 8 more for each pair.
    pub const MAX_LEN: usize = 8 << 10;

    pub(crate) const fn new() -> Self {
        Self(Vec::new())
    }

    pub(crate) fn push(&mut self, key: &str, value: impl AsRef<[u8]>) {
        for field in [key.as_bytes(), value.as_ref()] {
            self.0.extend_from_slice(&(field.len() as u32).to_le_bytes());
            self.0.extend_from_slice(field);
        }
    }

    /// The first value with this key.
    pub fn get(&self, key: &str) -> Option<&[u8]> {
        self.iter().find_map(|(each, value)| (each == key).then_some(value))
    }

    /// Every pair, in order.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &[u8])> {
        let mut rest = &self.0[..];
        let mut field = move || {
            let (len, bytes) = rest.split_first_chunk()?;
            let field;
            (field, rest) = bytes.split_at_checked(u32::from_le_bytes(*len) as usize)?;
            Some(field)
        };
        std::iter::from_fn(move || Some((str::from_utf8(field()?).ok()?, field()?))).fuse()
    }

    /// Whether there is no pair.
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}

impl fmt::Debug for Metadata {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pairs = self.iter().map(|(key, value)| (key, String::from_utf8_lossy(value)));
        f.debug_map().entries(pairs).finish()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn pairs_keep_their_order_and_cut_bytes_end_the_list() {
        let mut metadata = Metadata::new();
        metadata.push("a", [0, 255]);
        metadata.push("", "");
        metadata.push("a", "second");
        assert_eq!(metadata.get("a"), Some(&[0, 255][..]));
        assert_eq!(metadata.iter().map(|(key, _)| key).collect::<Vec<_>>(), ["a", "", "a"]);
        metadata.0.pop();
        assert_eq!(metadata.iter().count(), 2);
    }
}
