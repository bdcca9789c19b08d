//! The far end of the RDMA rows, on another host.
//!
//! The client sends a row's name and a probe's place in it, and is told the port of that probe's
//! listener. So it can start nothing but the benchmarks in the table.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread;
use std::time::{Duration, Instant};

use crate::process::{PATIENCE, Process};
use crate::rows::Row;
use crate::{Options, Result};

const LONGEST_LINE: u64 = 4096;

pub struct FarEnd(BufReader<TcpStream>);

impl FarEnd {
    /// Waits for it to listen.
    pub fn connect(address: SocketAddr) -> Result<Self> {
        let deadline = Instant::now() + PATIENCE;
        loop {
            match TcpStream::connect_timeout(&address, PATIENCE) {
                Ok(stream) => return Self::over(stream),
                Err(why) if Instant::now() > deadline => {
                    return Err(format!("{address}: {why}").into());
                }
                Err(_) => thread::sleep(Duration::from_millis(200)),
            }
        }
    }

    fn over(stream: TcpStream) -> Result<Self> {
        // Long enough for the other side to build its program first.
        stream.set_read_timeout(Some(10 * PATIENCE))?;
        Ok(Self(BufReader::new(stream)))
    }

    pub fn listen(&mut self, row: &Row, probe: usize) -> Result<SocketAddr> {
        self.say(&format!("{} {probe}", row.name))?;
        let answer = self.hear()?.ok_or("the far end has gone")?;
        let port = answer.parse().map_err(|_| format!("the far end says {answer:?}"))?;
        Ok(SocketAddr::new(self.0.get_ref().peer_addr()?.ip(), port))
    }

    fn say(&mut self, text: &str) -> Result<()> {
        let line: String =
            text.replace('\n', " ").chars().take(LONGEST_LINE as usize / 5).collect();
        Ok(self.0.get_mut().write_all(format!("{line}\n").as_bytes())?)
    }

    fn hear(&mut self) -> Result<Option<String>> {
        Ok(self.0.by_ref().take(LONGEST_LINE).lines().next().transpose()?)
    }
}

pub fn serve(address: SocketAddr, rows: &[Row], options: &Options) -> Result<()> {
    let (stream, _) = TcpListener::bind(address)?.accept()?;
    let ip = stream.local_addr()?.ip();
    let mut client = FarEnd::over(stream)?;
    let mut listener: Option<Process> = None;
    while let Some(request) = client.hear()? {
        listener.take().into_iter().for_each(Process::dismiss);
        let probe = request.split_once(' ').and_then(|(name, index)| {
            let row = rows.iter().find(|row| row.needs_rdma() && row.name == name)?;
            row.probes().nth(index.parse().ok()?)
        });
        let probe = probe.ok_or_else(|| "no such row; run one version on both hosts".into());
        match probe.and_then(|probe| Process::listen(probe, ip, options)) {
            Ok((process, address)) => {
                listener = Some(process);
                client.say(&address.port().to_string())?;
            }
            Err(error) => client.say(&error.to_string())?,
        }
    }
    Ok(())
}
