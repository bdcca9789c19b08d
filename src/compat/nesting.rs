//! Decoding with a bound on recursion, which postcard lacks: with a recursive type, a peer could
//! overflow the stack.

use std::cell::Cell;

use postcard::Deserializer;
use postcard::de_flavors::{Flavor, Slice};
use serde::de::DeserializeOwned;

/// An eighth of a thread's usual stack.
const MOST_STACK: usize = 256 << 10;

/// Every level of a recursive value begins with a tag or a length, so each passes through `pop`.
struct Shallow<'de> {
    bytes: Slice<'de>,
    stack_base: usize,
    too_deep: &'de Cell<bool>,
}

#[inline(always)]
fn stack_position() -> usize {
    let marker = 0u8;
    (&raw const marker).addr()
}

impl<'de> Flavor<'de> for Shallow<'de> {
    type Remainder = &'de [u8];
    type Source = &'de [u8];

    #[inline]
    fn pop(&mut self) -> postcard::Result<u8> {
        if stack_position().abs_diff(self.stack_base) > MOST_STACK {
            self.too_deep.set(true);
            return Err(postcard::Error::DeserializeBadEncoding);
        }
        self.bytes.pop()
    }

    #[inline]
    fn size_hint(&self) -> Option<usize> {
        self.bytes.size_hint()
    }

    #[inline]
    fn try_take_n(&mut self, count: usize) -> postcard::Result<&'de [u8]> {
        self.bytes.try_take_n(count)
    }

    fn finalize(self) -> postcard::Result<&'de [u8]> {
        self.bytes.finalize()
    }
}

/// A value and the number of bytes after it, or why there is none.
pub(super) fn take_from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> Result<(T, usize), String> {
    let too_deep = Cell::new(false);
    let source =
        Shallow { bytes: Slice::new(bytes), stack_base: stack_position(), too_deep: &too_deep };
    let mut deserializer = Deserializer::from_flavor(source);
    let value = T::deserialize(&mut deserializer);
    value.and_then(|value| Ok((value, deserializer.finalize()?.len()))).map_err(|error| {
        if too_deep.get() { "it is nested too deeply".into() } else { error.to_string() }
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[derive(serde::Deserialize)]
    enum Tree {
        Leaf,
        Chain(Box<Tree>),
        Branches(Vec<Tree>),
    }

    impl Tree {
        fn depth(&self) -> usize {
            match self {
                Self::Leaf => 0,
                Self::Chain(next) => 1 + next.depth(),
                Self::Branches(all) => 1 + all.iter().map(Self::depth).max().unwrap_or(0),
            }
        }
    }

    #[test]
    fn ordinary_nesting_decodes_and_endless_nesting_is_refused() {
        for level in [&[1][..], &[2, 1]] {
            let decode = |depth| {
                let bytes = [level.repeat(depth), vec![0]].concat();
                take_from_bytes::<Tree>(&bytes).map(|(tree, left)| (tree.depth(), left))
            };
            assert_eq!(decode(200), Ok((200, 0)));
            assert_eq!(decode(1_000_000), Err("it is nested too deeply".into()));
        }
    }
}
