//! The fuzz targets that need no worker. `transport/fuzz/run` gives one a long run.

mod descriptors;
mod handshake;
mod topics;

use postcard::de_flavors::Flavor;
use serde::de::DeserializeOwned;
use verbline_fuzz::Input;

/// Any value that postcard can carry, so that a new field or variant is fuzzed without being named.
pub(crate) fn plausible<T: DeserializeOwned>(input: &mut Input<'_>) -> Option<T> {
    (0..16).find_map(|_| {
        let source = Plausible { input, ones_due: 0, left: 400 };
        T::deserialize(&mut postcard::Deserializer::from_flavor(source)).ok()
    })
}

/// Bytes that are mostly good as a flag, a variant or a length, and sometimes the greatest number.
struct Plausible<'a, 'b> {
    input: &'a mut Input<'b>,
    ones_due: u8,
    /// Or a list would be as long as its length says.
    left: usize,
}

impl<'de, 'a: 'de, 'b: 'de> Flavor<'de> for Plausible<'a, 'b> {
    type Remainder = ();
    type Source = ();

    fn pop(&mut self) -> postcard::Result<u8> {
        self.left = self.left.checked_sub(1).ok_or(postcard::Error::DeserializeUnexpectedEnd)?;
        if self.ones_due > 0 {
            self.ones_due -= 1;
            return Ok(if self.ones_due == 0 { 1 } else { 0xff });
        }
        Ok(match self.input.any::<u8>() {
            choice @ ..160 => choice % 2,
            choice @ ..240 => choice % 20,
            240..250 => self.input.any(),
            _ => {
                self.ones_due = self.input.pick(&[2, 4, 9, 9]);
                0xff
            }
        })
    }

    /// So that no room is reserved on the strength of a length.
    fn size_hint(&self) -> Option<usize> {
        Some(0)
    }

    fn try_take_n(&mut self, len: usize) -> postcard::Result<&'de [u8]> {
        let texts = ["call", "stream", "t", ">", "t.*.u.v", "a\n\u{1b}[2J\u{202e}", "é é"];
        let text = self.input.pick(&texts).as_bytes();
        // Only text is taken in one piece, and postcard does not mind what length it then has.
        Ok(if len == 0 { &[] } else { text })
    }

    fn finalize(self) -> postcard::Result<()> {
        Ok(())
    }
}
