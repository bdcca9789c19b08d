//! The header that makes UD reliable.
//!
//! ```text
//! bytes 0..4    sequence number (zero in a pure ACK)
//! bytes 4..8    cumulative ACK: the first sequence number still missing
//! bytes 8..12   bits 0..8    selective ACK of the eight packets after that one
//!               bits 8..18   serial of this transmission
//!               bits 18..28  echo: the serial that last arrived from the peer
//!               bit 28       pure ACK
//!               bit 29       urgent: acknowledge without delay
//!               bit 30       partial: the selective ACK needs more than eight bits
//! ```
//!
//! A sequence number names a packet; a serial names one transmission of it. A partial pure ACK is
//! followed by the whole 128-bit selective ACK.

use zerocopy::little_endian::{U32, U128};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

/// The bits of a serial that cross the wire.
pub(crate) const SERIAL_MASK: u16 = (1 << 10) - 1;

const SERIAL_SHIFT: u32 = 8;
const ECHO_SHIFT: u32 = 18;
const ACK_ONLY: u32 = 1 << 28;
const URGENT: u32 = 1 << 29;
const PARTIAL: u32 = 1 << 30;

/// What a receiver has, as of one moment.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Report {
    /// Every packet before this one has arrived.
    pub(crate) cumulative: u32,
    /// Bit `i` says that packet `cumulative + 1 + i` has arrived.
    pub(crate) selective: u128,
    /// The serial that arrived last, or `None` if `selective` was cut short on the way: a clear
    /// bit is then no evidence of loss.
    pub(crate) echo: Option<u16>,
}

/// Precedes the frames of every reliable datagram.
#[derive(Clone, Copy, Debug, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub(crate) struct SequenceHeader {
    sequence: U32,
    cumulative: U32,
    control: U32,
}

const _: () = assert!(size_of::<SequenceHeader>() == 12);

impl SequenceHeader {
    /// The header of a sequenced packet.
    #[inline]
    pub(crate) fn data(sequence: u32, serial: u16, urgent: bool, report: Report) -> Self {
        let flags = if urgent { URGENT } else { 0 };
        Self::new(sequence, u32::from(serial & SERIAL_MASK) << SERIAL_SHIFT | flags, report)
    }

    #[inline]
    fn new(sequence: u32, mut control: u32, report: Report) -> Self {
        control |= u32::from(report.selective as u8);
        control |= u32::from(report.echo.unwrap_or(0) & SERIAL_MASK) << ECHO_SHIFT;
        if report.selective > u8::MAX.into() || report.echo.is_none() {
            control |= PARTIAL;
        }
        Self {
            sequence: sequence.into(),
            cumulative: report.cumulative.into(),
            control: control.into(),
        }
    }

    pub(crate) fn sequence(&self) -> u32 {
        self.sequence.get()
    }

    pub(crate) fn serial(&self) -> u16 {
        (self.control.get() >> SERIAL_SHIFT) as u16 & SERIAL_MASK
    }

    /// Whether the datagram is unsequenced and carries no frames.
    pub(crate) fn is_ack_only(&self) -> bool {
        self.control.get() & ACK_ONLY != 0
    }

    pub(crate) fn is_urgent(&self) -> bool {
        self.control.get() & URGENT != 0
    }

    pub(crate) fn is_partial(&self) -> bool {
        self.control.get() & PARTIAL != 0
    }

    /// Whether it is of a sequenced packet from a side that has nothing to repair or to hurry.
    #[inline]
    pub(crate) fn is_plain(&self) -> bool {
        self.control.get() & (ACK_ONLY | URGENT | PARTIAL | u32::from(u8::MAX)) == 0
    }

    #[inline]
    pub(crate) fn cumulative(&self) -> u32 {
        self.cumulative.get()
    }

    /// The acknowledgement in a [plain](Self::is_plain) header.
    #[inline]
    pub(crate) fn plain_report(&self) -> Report {
        let echo = Some((self.control.get() >> ECHO_SHIFT) as u16 & SERIAL_MASK);
        Report { cumulative: self.cumulative(), selective: 0, echo }
    }

    /// Reads the acknowledgement, given the `rest` of the datagram. `None` if that is cut short.
    #[inline]
    pub(crate) fn report(&self, rest: &[u8]) -> Option<Report> {
        let control = self.control.get();
        let echo = Some((control >> ECHO_SHIFT) as u16 & SERIAL_MASK);
        let (selective, echo) = match (self.is_partial(), self.is_ack_only()) {
            (false, _) => ((control as u8).into(), echo),
            (true, false) => ((control as u8).into(), None),
            (true, true) => (U128::read_from_prefix(rest).ok()?.0.get(), echo),
        };
        Some(Report { cumulative: self.cumulative.get(), selective, echo })
    }
}

/// An acknowledgement that travels alone.
#[derive(Clone, Copy, Debug, IntoBytes, Immutable)]
#[repr(C)]
pub(crate) struct PureAck {
    header: SequenceHeader,
    selective: U128,
}

impl PureAck {
    pub(crate) fn new(report: Report) -> Self {
        Self {
            header: SequenceHeader::new(0, ACK_ONLY, report),
            selective: report.selective.into(),
        }
    }

    /// What to send after the packet header: 12 bytes, or 28 after a loss.
    pub(crate) fn bytes(&self) -> &[u8] {
        if self.header.is_partial() { self.as_bytes() } else { self.header.as_bytes() }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_sit_where_the_layout_says() {
        let report = Report { cumulative: 0x0807_0605, selective: 0xa5, echo: Some(0x201) };
        let header = SequenceHeader::data(0x0403_0201, 0x7ff, true, report);
        assert_eq!(header.as_bytes(), [1, 2, 3, 4, 5, 6, 7, 8, 0xa5, 0xff, 0x07, 0x28]);
        assert_eq!(header.report(&[]), Some(report));
    }

    #[test]
    fn only_a_pure_ack_carries_a_long_selective_ack() {
        let report = Report { cumulative: 7, selective: 1 << 100 | 1, echo: Some(9) };
        let ack = PureAck::new(report);
        let (header, rest) = SequenceHeader::read_from_prefix(ack.bytes()).unwrap();
        assert_eq!(header.report(rest), Some(report));
        assert_eq!(header.report(&rest[1..]), None);

        let cut = Report { cumulative: 7, selective: 1, echo: None };
        assert_eq!(SequenceHeader::data(0, 0, false, report).report(rest), Some(cut));
    }
}
