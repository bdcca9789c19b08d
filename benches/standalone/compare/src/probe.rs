//! One run of one program: its command lines, and the figure in what it prints.

use std::net::{IpAddr, SocketAddr};
use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::{Options, Result, programs};

#[derive(Clone, PartialEq)]
pub struct Probe {
    pub tool: Tool,
    /// Words with `=` in them are environment variables.
    pub arguments: String,
    /// More of the same, which depart from the program's defaults.
    pub tuning: String,
    pub size: usize,
    /// Messages, or for tarpc milliseconds.
    pub count: u64,
    pub figure: Figure,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Tool {
    Verbline,
    Ucx,
    Libfabric,
    Perftest(&'static str),
    Peers,
    /// One run measures all its contenders. These are the RPC and the transport of one.
    Tarpc(&'static str, &'static str),
    Scale,
    Callgrind,
    Constant(u32),
}

/// In nanoseconds, messages or bytes a second, bytes, or a count.
#[derive(Clone, Copy, PartialEq)]
pub enum Figure {
    Median,
    TwiceMedian,
    Mean,
    Rate,
    Bandwidth,
    Setup,
    Resident,
    Instructions,
    /// Each leaves the library, for the adapter or for the kernel.
    PostsAndSystemCalls,
}

impl Figure {
    pub fn more_is_better(self) -> bool {
        matches!(self, Self::Rate | Self::Bandwidth)
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Side {
    Client,
    Listener,
}

impl Probe {
    pub fn new(tool: Tool, arguments: String, size: usize, count: u64, figure: Figure) -> Self {
        Self { tool, arguments, tuning: String::new(), size, count, figure }
    }

    /// The others start their own far end.
    pub fn needs_listener(&self) -> bool {
        matches!(self.tool, Tool::Verbline | Tool::Ucx | Tool::Libfabric | Tool::Perftest(_))
    }

    /// Finds it, or builds it.
    pub fn program(&self, options: &Options) -> Result<PathBuf> {
        use programs::installed;
        match self.tool {
            Tool::Verbline => programs::verbline(options),
            Tool::Ucx => installed(&options.ucx_perftest, "install UCX, or set UCX_PERFTEST"),
            Tool::Libfabric => installed("fi_pingpong", "install libfabric-bin"),
            Tool::Perftest(name) => installed(name, "install perftest"),
            Tool::Peers => programs::peers(),
            Tool::Tarpc(..) => programs::tarpc(),
            Tool::Scale => programs::scale(),
            Tool::Callgrind => Ok(programs::root().join("benches/instructions")),
            Tool::Constant(_) => Ok("true".into()),
        }
    }

    /// Each side is pinned to its core, and they meet at `address`.
    pub fn command(&self, side: Side, address: SocketAddr, options: &Options) -> Result<Command> {
        let cores = options.cores()?;
        let (core, port, size) = (cores[side as usize], address.port(), self.size);
        // perftest wants whole lists of work requests.
        let count = ((self.count as f64 * options.length) as u64).max(1).next_multiple_of(16);
        let host = if side == Side::Client { address.ip().to_string() } else { String::new() };
        let on_rdma = |flags: [&str; 2], port: &str| {
            let device = options.device.iter().map(|name| format!(" {}{name}{port}", flags[0]));
            let gid = options.gid_index.iter().map(|index| format!(" {}{index}", flags[1]));
            device.chain(gid).filter(|_| self.uses_rdma()).collect::<String>()
        };
        let program = self.program(options)?;
        let mut command = Command::new(&program);
        if matches!(self.tool, Tool::Libfabric | Tool::Perftest(_)) {
            command = Command::new("taskset");
            command.args(["-c", &core.to_string()]).arg(program);
        }

        let more = match self.tool {
            Tool::Verbline => {
                command.arg("bench");
                let role = if side == Side::Client { "connect" } else { "listen" };
                let open = if address.ip().is_loopback() { "" } else { "--no-auth" };
                let device = on_rdma(["--device ", "--gid-index "], "");
                let run = format!("--size {size} --count {count} --cores {core} --json");
                format!("{run} --{role} {address} {open}{device}")
            }
            Tool::Ucx => {
                let device = on_rdma(["UCX_NET_DEVICES=", "UCX_IB_GID_INDEX="], ":1");
                let six = if matches!(address.ip(), IpAddr::V6(_)) { "-6" } else { "" };
                let run = format!("-s {size} -n {count} -w {} -c {core}", count / 5);
                format!("{run} -p {port} {six} {host}{device}")
            }
            Tool::Libfabric => {
                command.envs(options.libfabric.iter().map(|path| ("LD_LIBRARY_PATH", path)));
                let flag = if side == Side::Client { "-P" } else { "-B" };
                format!("-S {size} -I {count} {flag} {port} {host}")
            }
            Tool::Perftest(_) => {
                let device = on_rdma(["-d ", "-x "], "");
                format!("-F -s {size} -n {count} -p {port}{device} {host}")
            }
            Tool::Peers => format!("{count} {} {}", cores[0], cores[1]),
            Tool::Tarpc(..) => {
                format!("--rounds 1 --millis {count} --cores {},{} --json", cores[0], cores[1])
            }
            Tool::Callgrind => "--json".into(),
            Tool::Scale | Tool::Constant(_) => String::new(),
        };

        // Verbline runs with its defaults, and UCX warns of a variable that it does not know.
        for (name, _) in std::env::vars_os() {
            let ours = name.as_encoded_bytes().starts_with(b"VERBLINE_");
            if (ours && name != "VERBLINE_LIBIBVERBS") || name == "UCX_PERFTEST" {
                command.env_remove(name);
            }
        }
        for word in [&self.arguments, &self.tuning, &more].into_iter().flat_map(|it| it.split(' '))
        {
            match word.split_once('=') {
                Some((name, value)) => _ = command.env(name, value),
                None if word.is_empty() => {}
                None => _ = command.arg(word),
            }
        }
        Ok(command)
    }

    fn uses_rdma(&self) -> bool {
        let marks = ["rdma", "UCX_TLS=rc", "UCX_TLS=ud", "-c"];
        self.arguments.split(' ').any(|word| marks.contains(&word))
    }

    pub fn read(&self, output: &str) -> Result<f64> {
        let figure = self.find(output).filter(|figure| figure.is_finite() && *figure > 0.0);
        Ok(figure.ok_or_else(|| format!("there is no result in {output:?}"))?)
    }

    fn find(&self, output: &str) -> Option<f64> {
        let size = self.size as f64;
        // In the last line that begins with this word.
        let column = |first: &str, index: usize| {
            let line =
                output.lines().rfind(|line| line.split_whitespace().next() == Some(first))?;
            line.split_whitespace().nth(index)?.parse::<f64>().ok()
        };
        let mut lines = output.lines().filter_map(|line| serde_json::from_str::<Value>(line).ok());
        let json = lines.rfind(|line| match self.tool {
            Tool::Tarpc(rpc, transport) => {
                let in_flight = if self.figure == Figure::Rate { 64 } else { 1 };
                line["rpc"] == rpc && line["transport"] == transport && line["window"] == in_flight
            }
            _ => true,
        });
        let field = |name: &str| json.as_ref()?[name].as_f64();
        Some(match (self.tool, self.figure) {
            (Tool::Ucx, Figure::Median) => column("Final:", 2)? * 1e3,
            (Tool::Ucx, Figure::Rate) => column("Final:", 8)?,
            (Tool::Ucx, Figure::Bandwidth) => column("Final:", 8)? * size,
            // From MB/s, which has more digits than its time for a transfer.
            (Tool::Libfabric, Figure::Mean) => size * 1e3 / column(&size.to_string(), 5)?,
            (Tool::Perftest(_), Figure::Median) => column(&size.to_string(), 4)? * 1e3,
            (Tool::Perftest(_), Figure::Rate) => column(&size.to_string(), 4)? * 1e6,
            (_, Figure::Median) => field("p50_ns")?,
            (_, Figure::TwiceMedian) => 2.0 * field("p50_ns")?,
            (_, Figure::Mean) => field("mean_ns")?,
            (_, Figure::Rate) => field("messages_per_sec")?,
            (_, Figure::Bandwidth) => field("bytes_per_sec")?,
            (_, Figure::Setup) => field("setup_ns")?,
            (_, Figure::Resident) => field("resident_bytes")?,
            (_, Figure::Instructions) => field("instructions")?,
            (_, Figure::PostsAndSystemCalls) => field("posts")? + field("system_calls")?,
        })
    }
}
