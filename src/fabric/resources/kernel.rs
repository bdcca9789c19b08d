//! The kernel's objects as rows, under iproute2's names. The numbers are those of
//! `rdma/rdma_netlink.h`.

use std::io;
use std::net::{IpAddr, SocketAddr};

use rustix::net::AddressFamily;

use super::netlink::{self, Attributes, malformed};
use super::{ResourceKind, Row, Value};

const CMD_RES_GET: u16 = 9;
const DEV_INDEX: u16 = 1;
const DEV_NAME: u16 = 2;
const SUMMARY: u16 = 15;
const SUMMARY_NAME: u16 = 17;
const SUMMARY_COUNT: u16 = 18;
const QP_TABLE: u16 = 19;
const LQPN: u16 = 21;
const DRIVER: u16 = 52;
const DRIVER_STRING: u16 = 54;
const DRIVER_S32: u16 = 56;
const DRIVER_U32: u16 = 57;
const DRIVER_S64: u16 = 58;
const DRIVER_U64: u16 = 59;
const MIN_RANGE: u16 = 91;
const MAX_RANGE: u16 = 92;

/// A field's name, its attribute, and how that is read.
type Field = (&'static str, u16, Form);

#[derive(Clone, Copy)]
enum Form {
    Number,
    Hex,
    Flag,
    Text,
    /// The names of the values from zero on.
    Word(&'static str),
    QpType,
    PortSpace,
    Address,
    QpRanges,
}

const PORT: Field = ("port", 3, Form::Number);
const PDN: Field = ("pdn", 60, Form::Number);
const CQN: Field = ("cqn", 61, Form::Number);
const CTXN: Field = ("ctxn", 64, Form::Number);
const USERS: Field = ("users", 38, Form::Number);
/// Either a thread or a module owns an object.
const OWNER: &[Field] = &[("pid", 28, Form::Number), ("comm", 29, Form::Text)];

const QP_TYPES: &str = "SMI GSI RC UC UD RAW_IPV6 RAW_ETHERTYPE UNKNOWN RAW_PACKET XRC_INI XRC_TGT";
const QP: &[Field] = &[
    PORT,
    ("lqpn", LQPN, Form::Number),
    ("rqpn", 22, Form::Number),
    ("type", 26, Form::QpType),
    ("state", 27, Form::Word("RESET INIT RTR RTS SQD SQE ERR")),
    ("rq-psn", 23, Form::Number),
    ("sq-psn", 24, Form::Number),
    ("path-mig-state", 25, Form::Word("MIGRATED REARM ARMED")),
    PDN,
];
const CQ: &[Field] = &[
    CQN,
    ("cqe", 37, Form::Number),
    USERS,
    ("poll-ctx", 39, Form::Word("DIRECT SOFTIRQ WORKQUEUE UNBOUND_WORKQUEUE")),
    ("adaptive-moderation", 84, Form::Flag),
    CTXN,
];
const SRQ: &[Field] = &[
    ("srqn", 90, Form::Number),
    ("type", 26, Form::Word("BASIC XRC TM")),
    ("lqpn", QP_TABLE, Form::QpRanges),
    PDN,
    CQN,
];
const MR: &[Field] = &[
    ("mrn", 62, Form::Number),
    ("rkey", 42, Form::Hex),
    ("lkey", 43, Form::Hex),
    ("iova", 44, Form::Hex),
    ("mrlen", 45, Form::Number),
    PDN,
];
const PD: &[Field] =
    &[PDN, ("local_dma_lkey", 48, Form::Hex), USERS, ("unsafe_global_rkey", 49, Form::Hex), CTXN];
const CM_ID_STATES: &str = "IDLE ADDR_QUERY ADDR_RESOLVED ROUTE_QUERY ROUTE_RESOLVED CONNECT \
                            DISCONNECT ADDR_BOUND LISTEN DEVICE_REMOVAL DESTROYING";
const CM_ID: &[Field] = &[
    PORT,
    ("cm-idn", 63, Form::Number),
    ("lqpn", LQPN, Form::Number),
    ("qp-type", 26, Form::QpType),
    ("state", 27, Form::Word(CM_ID_STATES)),
    ("ps", 32, Form::PortSpace),
    ("src-addr", 33, Form::Address),
    ("dst-addr", 34, Form::Address),
];

/// All that a field can say, if it is one of a few words.
pub(super) fn words(kind: ResourceKind, name: &str) -> Option<Vec<&'static str>> {
    let &(.., form) = layout(kind)?.2.iter().find(|field| field.0 == name)?;
    match form {
        Form::Word(words) => Some(words.split(' ').collect()),
        Form::QpType => Some(QP_TYPES.split(' ').chain(["DRIVER"]).collect()),
        Form::PortSpace => Some(vec!["IPoIB", "TCP", "UDP", "---"]),
        _ => None,
    }
}

/// The command that dumps a kind, the table that answers it, and the fields of each entry. An
/// entry's attribute always follows its table's.
fn layout(kind: ResourceKind) -> Option<(u16, u16, &'static [Field])> {
    Some(match kind {
        ResourceKind::Qp => (10, QP_TABLE, QP),
        ResourceKind::CmId => (11, 30, CM_ID),
        ResourceKind::Cq => (12, 35, CQ),
        ResourceKind::Mr => (13, 40, MR),
        ResourceKind::Pd => (14, 46, PD),
        ResourceKind::Ctx => (22, 86, &[CTXN]),
        ResourceKind::Srq => (23, 88, SRQ),
        ResourceKind::Conn => return None,
    })
}

/// A row for each device, with a count of each kind that the kernel tracks.
pub(super) fn summary() -> io::Result<Vec<Row>> {
    let mut rows = Vec::new();
    netlink::dump(CMD_RES_GET, None, |message| decode_summary(&message).map(|it| rows.push(it)))?;
    Ok(rows)
}

/// The objects of one kind on the device of a row of the [`summary`].
pub(super) fn objects(device: &Row, kind: ResourceKind) -> io::Result<Vec<Row>> {
    let mut rows = Vec::new();
    // A kernel that does not count a kind cannot dump it.
    let layout = layout(kind).filter(|_| device.get(kind.name()).is_some());
    let (Some((command, ..)), Some(index)) = (layout, device.number("ifindex")) else {
        return Ok(rows);
    };
    let dumped = netlink::dump(command, Some((DEV_INDEX, index as u32)), |message| {
        decode_objects(kind, &message).map(|more| rows.extend(more))
    });
    match dumped {
        // The device has gone since, and its objects with it.
        Err(_) if summary()?.iter().all(|it| it.number("ifindex") != Some(index)) => Ok(Vec::new()),
        dumped => dumped.map(|()| rows),
    }
}

fn device(message: &Attributes<'_>) -> io::Result<Row> {
    let (index, name) =
        message.number(DEV_INDEX).zip(message.text(DEV_NAME)).ok_or_else(malformed)?;
    Ok(Row::default().with("ifindex", index).with("ifname", name))
}

pub(super) fn decode_summary(message: &Attributes<'_>) -> io::Result<Row> {
    let mut row = device(message)?;
    for entry in message.entries(SUMMARY, SUMMARY + 1)? {
        row.set(entry.text(SUMMARY_NAME).ok_or_else(malformed)?, entry.number(SUMMARY_COUNT));
    }
    Ok(row)
}

pub(super) fn decode_objects(kind: ResourceKind, message: &Attributes<'_>) -> io::Result<Vec<Row>> {
    let Some((_, table, fields)) = layout(kind) else { return Ok(Vec::new()) };
    let device = device(message)?;
    let decode = |entry: Attributes<'_>| {
        let mut row = device.clone();
        for &(name, attribute, form) in fields.iter().chain(OWNER) {
            row.set(name, form.read(&entry, attribute));
        }
        add_driver_fields(&mut row, Attributes::parse(entry.get(DRIVER).unwrap_or_default())?);
        Ok(row)
    };
    message.entries(table, table + 1)?.into_iter().map(decode).collect()
}

impl Form {
    /// `None` if the attribute is absent, or is not what it should be.
    fn read(self, entry: &Attributes<'_>, attribute: u16) -> Option<Value> {
        let (number, word) = (entry.number(attribute), |word: &str| Value::Text(word.to_owned()));
        Some(match self {
            Self::Number => Value::Number(number?),
            Self::Hex => Value::Hex(number?),
            Self::Flag => Value::Flag(number? != 0),
            Self::Text => Value::Text(entry.text(attribute)?),
            Self::Word(words) => word(words.split(' ').nth(number? as usize).unwrap_or("UNKNOWN")),
            Self::QpType if number? == 0xff => word("DRIVER"),
            Self::QpType => Self::Word(QP_TYPES).read(entry, attribute)?,
            Self::PortSpace => word(match number? {
                // iproute2 gives InfiniBand's own space this name too.
                0x2 | 0x13f => "IPoIB",
                0x106 => "TCP",
                0x111 => "UDP",
                _ => "---",
            }),
            Self::Address => Value::Address(address(entry.get(attribute)?)?),
            Self::QpRanges => {
                let entries = entry.entries(attribute, attribute + 1).ok()?;
                let ranges = entries.iter().filter_map(|it| match it.number(LQPN) {
                    Some(only) => Some(only..=only),
                    None => Some(it.number(MIN_RANGE)?..=it.number(MAX_RANGE)?),
                });
                Value::Ranges(Some(ranges.collect::<Vec<_>>()).filter(|all| !all.is_empty())?)
            }
        })
    }
}

/// Reads a `sockaddr_storage`.
fn address(bytes: &[u8]) -> Option<SocketAddr> {
    let (&[a, b, c, d], rest) = bytes.split_first_chunk()?;
    let ip = match AddressFamily::from_raw(u16::from_ne_bytes([a, b])) {
        AddressFamily::INET => IpAddr::from(*rest.first_chunk::<4>()?),
        AddressFamily::INET6 => IpAddr::from(*rest.get(4..)?.first_chunk::<16>()?),
        _ => return None,
    };
    Some(SocketAddr::new(ip, u16::from_be_bytes([c, d])))
}

/// They come as a name and then a value, perhaps with padding and a hint for printing between.
fn add_driver_fields(row: &mut Row, table: Attributes<'_>) {
    let mut name = None;
    for (kind, bytes) in table.0 {
        let number = netlink::number(bytes);
        let value = match kind {
            DRIVER_STRING if name.is_none() => {
                name = Some(format!("drv_{}", netlink::text(bytes)));
                continue;
            }
            DRIVER_STRING => Some(Value::Text(netlink::text(bytes))),
            DRIVER_S32 => number.map(|number| Value::Signed((number as i32).into())),
            DRIVER_S64 => number.map(|number| Value::Signed(number.cast_signed())),
            DRIVER_U32 | DRIVER_U64 => number.map(Value::Number),
            _ => continue,
        };
        if let Some(name) = name.take() {
            row.set(name, value);
        }
    }
}
