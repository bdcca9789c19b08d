//! An object as named fields, since which of them it has depends on the kernel, the driver, the
//! reader's privileges and the owner.

use std::borrow::Cow;
use std::fmt;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use serde::{Serialize, Serializer};

/// One object, or one device's counts. It serializes as a map.
///
/// A field that `rdma -j resource show` has too has the same name and value here. One that is not
/// known is absent.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Row(Vec<(Cow<'static, str>, Value)>);

/// The value of one of a [`Row`]'s fields.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Value {
    /// A count, a size or an id.
    Number(u64),
    /// A driver's field that may be negative.
    Signed(i64),
    /// A key or a memory address. It displays as `0x2a1`, and serializes as `"2a1"`.
    Hex(u64),
    /// On or off.
    Flag(bool),
    /// Any text. Another process or a peer may have chosen it, and it displays unescaped.
    Text(String),
    /// An IP address and a port.
    Address(SocketAddr),
    /// QP numbers. They display as `5-7,9`, and serialize as `["5-7", "9"]`.
    Ranges(Vec<RangeInclusive<u64>>),
}

impl Row {
    /// The field of that name.
    pub fn get(&self, name: &str) -> Option<&Value> {
        self.0.iter().find(|(each, _)| each == name).map(|(_, value)| value)
    }

    /// The field of that name, if it is a [`Value::Number`] or a [`Value::Hex`].
    pub fn number(&self, name: &str) -> Option<u64> {
        match self.get(name)? {
            Value::Number(number) | Value::Hex(number) => Some(*number),
            _ => None,
        }
    }

    /// The field of that name, if it is a [`Value::Text`].
    pub fn text(&self, name: &str) -> Option<&str> {
        match self.get(name)? {
            Value::Text(text) => Some(text),
            _ => None,
        }
    }

    /// Every field.
    pub fn fields(&self) -> impl Iterator<Item = (&str, &Value)> {
        self.0.iter().map(|(name, value)| (&**name, value))
    }

    /// Adds or replaces a field, if there is a value.
    pub(super) fn set(&mut self, name: impl Into<Cow<'static, str>>, value: impl Known) {
        let (name, Some(value)) = (name.into(), value.value()) else { return };
        match self.0.iter_mut().find(|(each, _)| *each == name) {
            Some((_, old)) => *old = value,
            None => self.0.push((name, value)),
        }
    }

    pub(super) fn with(mut self, name: &'static str, value: impl Known) -> Self {
        self.set(name, value);
        self
    }

    /// Takes those of the other's fields that it lacks.
    pub(super) fn complete_from(&mut self, other: Self) {
        for (name, value) in other.0 {
            if self.get(&name).is_none() {
                self.0.push((name, value));
            }
        }
    }
}

/// What may be a field's value.
pub(super) trait Known {
    fn value(self) -> Option<Value>;
}

impl<T: Known> Known for Option<T> {
    fn value(self) -> Option<Value> {
        self?.value()
    }
}

macro_rules! known {
    ($($($type:ty),+ => $convert:expr;)*) => {$($(
        impl Known for $type {
            fn value(self) -> Option<Value> {
                Some($convert(self))
            }
        }
    )+)*};
}

known! {
    Value => std::convert::identity;
    u64 => Value::Number;
    u8, u32, usize => |number| Value::Number(number as u64);
    bool => Value::Flag;
    String => Value::Text;
    &str, &String => |text| Value::Text(String::from(text));
}

/// Joins numbers that follow one another.
pub(super) fn ranges(numbers: impl IntoIterator<Item = u64>) -> Option<Value> {
    let mut numbers: Vec<_> = numbers.into_iter().collect();
    numbers.sort_unstable();
    let runs = numbers.chunk_by(|a, b| b - a <= 1).map(|run| run[0]..=run[run.len() - 1]);
    (!numbers.is_empty()).then(|| Value::Ranges(runs.collect()))
}

fn spell(range: &RangeInclusive<u64>) -> String {
    match (range.start(), range.end()) {
        (only, end) if only == end => only.to_string(),
        (start, end) => format!("{start}-{end}"),
    }
}

impl fmt::Display for Value {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Signed(number) => number.fmt(f),
            Self::Hex(number) => f.pad(&format!("{number:#x}")),
            Self::Flag(flag) => f.pad(if *flag { "on" } else { "off" }),
            Self::Text(text) => f.pad(text),
            Self::Address(address) => address.fmt(f),
            Self::Ranges(ranges) => f.pad(&ranges.iter().map(spell).collect::<Vec<_>>().join(",")),
        }
    }
}

impl Serialize for Value {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        match self {
            Self::Number(number) => to.serialize_u64(*number),
            Self::Signed(number) => to.serialize_i64(*number),
            Self::Flag(flag) => to.serialize_bool(*flag),
            Self::Hex(number) => to.collect_str(&format_args!("{number:x}")),
            Self::Text(text) => to.serialize_str(text),
            // iproute2 puts no brackets around an IPv6 address.
            Self::Address(at) => to.collect_str(&format_args!("{}:{}", at.ip(), at.port())),
            Self::Ranges(ranges) => to.collect_seq(ranges.iter().map(spell)),
        }
    }
}

impl Serialize for Row {
    fn serialize<S: Serializer>(&self, to: S) -> Result<S::Ok, S::Error> {
        to.collect_map(self.fields())
    }
}
