//! Dumps from the kernel's RDMA netlink service: the socket, and the framing of its messages.

use std::io;
use std::os::fd::OwnedFd;
use std::time::Duration;

use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::{self, SocketAddrNetlink};
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

const HEADER_LEN: usize = 16;
const ATTRIBUTE_HEADER_LEN: usize = 4;
const NLMSG_ERROR: u16 = 2;
const NLMSG_DONE: u16 = 3;
const NLM_F_REQUEST_DUMP: u16 = 0x301;
/// The service's number, which is the upper part of a message's type.
const NLDEV: u16 = 5 << 10;
/// The rest of an attribute's type is flags.
const TYPE_MASK: u16 = 0x3fff;
/// Twice the most that the kernel puts in one part of a dump.
const DATAGRAM_LEN: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(10);

/// Calls `each` with the attributes of every message that answers `command`. `argument` is the
/// type and value of the request's one attribute.
pub(super) fn dump(
    command: u16,
    argument: Option<(u16, u32)>,
    mut each: impl FnMut(Attributes<'_>) -> io::Result<()>,
) -> io::Result<()> {
    // A socket for each dump, so that the rest of a failed one cannot be taken for the next.
    let socket = open()?;
    retry_on_intr(|| net::send(&socket, &request(command, argument), SendFlags::empty()))?;
    let mut buffer = vec![0; DATAGRAM_LEN];
    loop {
        let len = match retry_on_intr(|| net::recv(&socket, &mut buffer[..], RecvFlags::TRUNC)) {
            Err(Errno::AGAIN) => return Err(Errno::TIMEDOUT.into()),
            received => received?.1,
        };
        if read_datagram(buffer.get(..len).ok_or_else(malformed)?, &mut each)? {
            return Ok(());
        }
    }
}

fn open() -> io::Result<OwnedFd> {
    let (family, flags) = (AddressFamily::NETLINK, SocketFlags::CLOEXEC);
    let socket = net::socket_with(family, SocketType::RAW, flags, Some(netlink::RDMA))?;
    sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(PATIENCE))?;
    // From here on only the kernel can send to it.
    net::connect(&socket, &SocketAddrNetlink::new(0, 0))?;
    Ok(socket)
}

fn request(command: u16, argument: Option<(u16, u32)>) -> Vec<u8> {
    let attribute = argument.map(|(kind, value)| attribute(kind, &value.to_ne_bytes()));
    message(NLDEV | command, &attribute.unwrap_or_default())
}

pub(super) fn message(kind: u16, body: &[u8]) -> Vec<u8> {
    let len = ((HEADER_LEN + body.len()) as u32).to_ne_bytes();
    [&len[..], &kind.to_ne_bytes(), &NLM_F_REQUEST_DUMP.to_ne_bytes(), &[0; 8], body].concat()
}

pub(super) fn attribute(kind: u16, value: &[u8]) -> Vec<u8> {
    let len = ATTRIBUTE_HEADER_LEN + value.len();
    let mut bytes = [&(len as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), value].concat();
    bytes.resize(len.next_multiple_of(4), 0);
    bytes
}

/// Returns whether the dump has ended.
pub(super) fn read_datagram(
    mut rest: &[u8],
    each: &mut impl FnMut(Attributes<'_>) -> io::Result<()>,
) -> io::Result<bool> {
    while !rest.is_empty() {
        let &[a, b, c, d, e, f] = rest.first_chunk().ok_or_else(malformed)?;
        let body = take(&mut rest, HEADER_LEN, u32::from_ne_bytes([a, b, c, d]) as usize)?;
        match u16::from_ne_bytes([e, f]) {
            // A dump that fails midway says so in its last message.
            NLMSG_ERROR | NLMSG_DONE => {
                return match i32::from_ne_bytes(*body.first_chunk().ok_or_else(malformed)?) {
                    0.. => Ok(true),
                    errno => Err(io::Error::from_raw_os_error(errno.saturating_neg())),
                };
            }
            NLDEV.. => each(Attributes::parse(body)?)?,
            _ => {}
        }
    }
    Ok(false)
}

/// Takes a record of `len` bytes with its padding, and returns what follows its header.
fn take<'a>(rest: &mut &'a [u8], header_len: usize, len: usize) -> io::Result<&'a [u8]> {
    let body = rest.get(header_len..len).ok_or_else(malformed)?;
    *rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
    Ok(body)
}

pub(super) fn malformed() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "the kernel's answer is malformed")
}

/// Types and values, in the order that they came.
pub(super) struct Attributes<'a>(pub Vec<(u16, &'a [u8])>);

impl<'a> Attributes<'a> {
    pub fn parse(mut rest: &'a [u8]) -> io::Result<Self> {
        let mut all = Vec::new();
        while !rest.is_empty() {
            let &[a, b, c, d] = rest.first_chunk().ok_or_else(malformed)?;
            let value = take(&mut rest, ATTRIBUTE_HEADER_LEN, u16::from_ne_bytes([a, b]).into())?;
            all.push((u16::from_ne_bytes([c, d]) & TYPE_MASK, value));
        }
        Ok(Self(all))
    }

    pub fn get(&self, kind: u16) -> Option<&'a [u8]> {
        self.0.iter().find(|(each, _)| *each == kind).map(|(_, value)| *value)
    }

    pub fn number(&self, kind: u16) -> Option<u64> {
        number(self.get(kind)?)
    }

    pub fn text(&self, kind: u16) -> Option<String> {
        self.get(kind).map(text)
    }

    /// The entries of a table, of which there are none if it is absent.
    pub fn entries(&self, table: u16, entry: u16) -> io::Result<Vec<Self>> {
        let table = Self::parse(self.get(table).unwrap_or_default())?.0.into_iter();
        table.filter(|(kind, _)| *kind == entry).map(|(_, value)| Self::parse(value)).collect()
    }
}

/// An unsigned integer of any width.
pub(super) fn number(value: &[u8]) -> Option<u64> {
    match *value {
        [byte] => Some(byte.into()),
        [a, b] => Some(u16::from_ne_bytes([a, b]).into()),
        [a, b, c, d] => Some(u32::from_ne_bytes([a, b, c, d]).into()),
        _ => Some(u64::from_ne_bytes(value.try_into().ok()?)),
    }
}

pub(super) fn text(value: &[u8]) -> String {
    String::from_utf8_lossy(value.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
