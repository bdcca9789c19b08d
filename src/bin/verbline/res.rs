//! `verbline res`: a summary, or a row for each object.

use verbline::fabric::{ResourceKind, Resources, Row};
use verbline::{ErrorKind, inspect};

use crate::failure::{Failure, Result, note};
use crate::table::{self, Table, escaped};

const EXAMPLES: &str = "\
Examples:
  verbline res                             a count of each kind on each device
  verbline res qp link mlx5_0/1 lqpn 5-7   filters as for `rdma resource show`
  verbline res qp type rc,ud state err -d
  verbline res conn pid 1234               what each connection waits for";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Args {
    /// One of qp, cq, srq, mr, pd, ctx, cm_id and conn, and then filters, each a name and a value
    #[arg(value_name = "KIND [FILTER VALUE]")]
    words: Vec<String>,

    /// The same as the filter `link`
    #[arg(long, value_name = "NAME[:PORT]")]
    device: Option<String>,

    /// Like the filter `pid`, but fails if that process has no rows and cannot be asked
    #[arg(long, value_name = "N")]
    pid: Option<u32>,

    /// Give every field a column
    #[arg(long, short, action = clap::ArgAction::Count)]
    details: u8,

    /// Print one JSON array, with every field
    #[arg(long, short)]
    json: bool,

    /// Print the metrics of the process --pid as Prometheus text
    #[arg(long, requires = "pid", conflicts_with_all = ["words", "device", "details", "json"])]
    prometheus: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(pid) = args.pid.filter(|_| args.prometheus) {
        return table::print(inspect::snapshot(pid)?.prometheus());
    }
    let (kind, question) = question(args)?;
    let listing = question.list()?;
    // A summary has a row for each device, whoever owns what.
    let counts =
        |row: &Row| ResourceKind::ALL.iter().any(|it| row.number(&it.to_string()) > Some(0));
    let found = listing.rows.iter().any(|row| kind.is_some() || counts(row));
    // That would read as a process with no queues.
    if let (Some(_), false, [why, ..]) = (args.pid, found, &listing.unanswered[..]) {
        return Err(why.clone().into());
    }
    match args.json {
        true => table::print(table::json(&listing.rows))?,
        false => table::print(tabulate(kind, &listing.rows, args.details > 0))?,
    }
    let unfiltered = kind.is_none() && args.words.is_empty() && args.pid.is_none();
    if unfiltered && args.device.is_none() && !args.json && listing.rows.is_empty() {
        note("note: there is no RDMA device; to see a program's queues, set VERBLINE_INSPECT=1");
    }
    // A process that is not Verbline's is no news if the kernel has its rows.
    let explained = |kind| kind == ErrorKind::Unavailable && found;
    for why in listing.unanswered.iter().filter(|why| !explained(why.kind())) {
        note(format_args!("note: {}", escaped(why)));
    }
    Ok(())
}

fn question(args: &Args) -> Result<(Option<ResourceKind>, Resources)> {
    let mut words: Vec<_> = args.words.iter().map(String::as_str).collect();
    // For fingers that know `rdma resource show`.
    if matches!(words.first(), Some(&("show" | "list"))) {
        words.remove(0);
    }
    let mut kinds = ResourceKind::ALL.iter().copied();
    let kind = kinds.find(|kind| words.first() == Some(&&*kind.to_string()));
    match (kind, &words[..]) {
        (Some(_), _) => _ = words.remove(0),
        (None, [] | ["dev" | "link" | "pid", ..]) => {}
        (None, [word, ..]) => {
            let kinds: Vec<_> = ResourceKind::ALL.iter().map(ResourceKind::to_string).collect();
            let remedy = format!("use one of {}, or `dev NAME` for one device", kinds.join(", "));
            return Err(Failure::usage(format!("{word:?} is not a kind of object; {remedy}")));
        }
    }
    if let [.., last] = words[..]
        && words.len() % 2 == 1
    {
        return Err(Failure::usage(format!("{last:?} has no value; a filter is like `lqpn 5-7`")));
    }
    let pid = args.pid.map(|pid| pid.to_string());
    words.extend(args.device.iter().flat_map(|device| ["link", device]));
    words.extend(pid.iter().flat_map(|pid| ["pid", pid]));
    let all = kind.map_or_else(Resources::summary, Resources::of);
    let question = words.chunks(2).try_fold(all, |it, filter| it.filter(filter[0], filter[1]));
    Ok((kind, question.map_err(Failure::usage)?))
}

/// The columns after the device's. One that no row has a value for is left out.
fn usual_columns(kind: Option<ResourceKind>) -> &'static str {
    match kind {
        None => "pd cq qp cm_id mr ctx srq conn",
        Some(ResourceKind::Qp) => {
            "lqpn rqpn type state pid comm worker core peer peer-name sends credits drain"
        }
        Some(ResourceKind::Cq) => "cqn cqe users poll-ctx pid comm worker core qps sends failure",
        Some(ResourceKind::Srq) => "srqn type pid comm worker core serves posted buffers lqpn",
        Some(ResourceKind::Mr) => "mrn lkey mrlen pdn pid comm worker purpose",
        Some(ResourceKind::Pd) => "pdn users ctxn pid comm node",
        Some(ResourceKind::Ctx) => "ctxn pid comm node pinned",
        Some(ResourceKind::CmId) => "cm-idn lqpn qp-type state ps pid comm src-addr dst-addr",
        Some(ResourceKind::Conn) => {
            "type lqpn state pid worker core peer peer-name sends credits backlog diagnosis"
        }
        Some(_) => "pid comm",
    }
}

fn tabulate(kind: Option<ResourceKind>, rows: &[Row], details: bool) -> Table {
    let mut columns: Vec<_> = usual_columns(kind).split(' ').collect();
    // A thread's id alone would not lead to its process.
    let threaded = |row: &Row| row.get("process").is_some_and(|id| Some(id) != row.get("pid"));
    if let Some(at) = columns.iter().position(|&name| name == "pid")
        && rows.iter().any(threaded)
    {
        columns.insert(at, "process");
    }
    for (name, _) in rows.iter().flat_map(Row::fields).filter(|_| details) {
        if !columns.contains(&name) && !["ifindex", "ifname", "port", "send-depth"].contains(&name)
        {
            columns.push(name);
        }
    }
    columns.retain(|name| rows.is_empty() || rows.iter().any(|row| row.get(name).is_some()));
    columns.sort_by_key(|&name| name == "diagnosis");
    let has_ports =
        matches!(kind, Some(ResourceKind::Qp | ResourceKind::CmId | ResourceKind::Conn));
    columns.insert(0, if has_ports { "link" } else { "dev" });
    let mut table = Table::new(columns.iter().map(|name| name.to_uppercase()));
    rows.iter().for_each(|row| table.row(columns.iter().map(|name| cell(row, name))));
    table
}

fn cell(row: &Row, column: &str) -> String {
    let shown = |name| row.get(name).map_or("-".to_owned(), ToString::to_string);
    match column {
        "dev" => shown("ifname"),
        "link" => format!("{}/{}", shown("ifname"), shown("port")),
        "sends" if row.get("send-depth").is_some() => {
            format!("{}/{}", shown("sends"), shown("send-depth"))
        }
        // As `ps` shows a kernel thread.
        "comm" if row.get("pid").is_none() && row.get("comm").is_some() => {
            format!("[{}]", shown("comm"))
        }
        _ => shown(column),
    }
}
