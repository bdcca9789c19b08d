//! Queues, memory regions and connections, and who owns each: what the kernel lists of every
//! process, joined with what Verbline processes say of themselves.

mod filter;
mod join;
mod kernel;
mod netlink;
mod owned;
mod owners;
mod row;
#[cfg(test)]
mod tests;

use std::fmt;

use verbline_transport::verbs;

use self::filter::Filters;
pub use self::row::{Row, Value};
use crate::inspect::Snapshot;
use crate::{Error, ErrorKind};

/// What [`Resources`] can list. It displays as the word that `verbline res` takes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ResourceKind {
    /// Protection domains.
    Pd,
    /// Completion queues.
    Cq,
    /// Queue pairs.
    Qp,
    /// librdmacm's ids.
    CmId,
    /// Memory regions.
    Mr,
    /// Open devices.
    Ctx,
    /// Shared receive queues.
    Srq,
    /// Verbline's connections.
    Conn,
}

impl ResourceKind {
    /// In the order of a summary's counts.
    pub const ALL: &[Self] =
        &[Self::Pd, Self::Cq, Self::Qp, Self::CmId, Self::Mr, Self::Ctx, Self::Srq, Self::Conn];

    fn name(self) -> &'static str {
        ["pd", "cq", "qp", "cm_id", "mr", "ctx", "srq", "conn"][self as usize]
    }
}

impl fmt::Display for ResourceKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A question about this host's objects. `docs/inspecting.md` lists the fields of each kind.
///
/// ```no_run
/// use verbline::fabric::{ResourceKind, Resources};
///
/// for row in Resources::of(ResourceKind::Qp).filter("state", "ERR,SQE")?.list()?.rows {
///     println!("QP {:?} with {:?}", row.number("lqpn"), row.text("peer"));
/// }
/// # Ok::<(), verbline::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Resources {
    kind: Option<ResourceKind>,
    filters: Filters,
}

/// The answer to [`Resources`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Listing {
    /// The kernel's in its own order, then those of the software device.
    pub rows: Vec<Row>,
    /// Why some Verbline processes, or some of their workers, did not answer. Their rows lack what
    /// only they could tell.
    pub unanswered: Vec<Error>,
}

impl Resources {
    /// A row for each device, with a count of each kind. It takes the filters `dev` and `pid`.
    pub fn summary() -> Self {
        Self { kind: None, filters: Filters::default() }
    }

    /// A row for each object of one kind.
    pub fn of(kind: ResourceKind) -> Self {
        Self { kind: Some(kind), ..Self::summary() }
    }

    /// Keeps the rows whose field `name` has one of `values`, which are as `rdma resource show`
    /// takes them: `5-7,9` for numbers, `rc,ud` for text in either case, and `mlx5_0/1` for `link`.
    /// The kernel's `pid` is a thread's id; this filter also takes that of the thread's process.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::InvalidInput`] if the kind has no such field, or cannot have such values.
    pub fn filter(mut self, name: &str, values: &str) -> Result<Self, Error> {
        self.filters.add(self.kind, name, values)?;
        Ok(self)
    }

    /// Asks the kernel and this user's Verbline processes. It blocks for some seconds if one of
    /// those is stopped. A host without RDMA has only the software device's rows.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::Unavailable`] if a filter names a device or a port that the host does not have.
    /// Others if the kernel has devices but will not list their objects, or `/proc` is unreadable.
    pub fn list(&self) -> Result<Listing, Error> {
        let (snapshots, unanswered) = match self.kind {
            // They have nothing to add to these, so a stopped one need not hold the answer up.
            Some(ResourceKind::CmId) => Default::default(),
            _ => owners::ask(&self.filters)?,
        };
        let devices = match kernel::summary() {
            // Its netlink service comes with the first driver.
            Err(_) if verbs::kernel_devices().is_empty() => Vec::new(),
            devices => devices.map_err(kernel_error)?,
        };
        let mut host = Host { devices, snapshots };
        self.filters.check_devices(&host.device_names())?;
        host.devices.retain(|device| self.filters.admit_device(device));
        let rows = match self.kind {
            Some(kind) => self.filters.apply(kind, host.rows(kind, true)?),
            None => self.count(&host)?,
        };
        Ok(Listing { rows, unanswered })
    }

    /// The kernel's own counts serve unless only some processes' objects are wanted.
    fn count(&self, host: &Host) -> Result<Vec<Row>, Error> {
        let recount = self.filters.has("pid");
        let mut summary = host.devices.clone();
        for &kind in ResourceKind::ALL {
            let counted = |device: &Row| device.number(kind.name()).filter(|_| !recount);
            summary.iter_mut().for_each(|it| it.set(kind.name(), counted(it).unwrap_or(0)));
            for row in self.filters.apply(kind, host.rows(kind, recount)?) {
                let Some(name) = row.text("ifname") else { continue };
                let known = summary.iter().position(|it| it.text("ifname") == Some(name));
                let index = known.unwrap_or_else(|| {
                    let (kinds, new) = (ResourceKind::ALL.iter(), Row::default());
                    summary
                        .push(kinds.fold(new.with("ifname", name), |it, k| it.with(k.name(), 0u8)));
                    summary.len() - 1
                });
                let count = summary[index].number(kind.name()).unwrap_or(0);
                summary[index].set(kind.name(), count + 1);
            }
        }
        Ok(summary)
    }
}

struct Host {
    /// The kernel's summary.
    devices: Vec<Row>,
    snapshots: Vec<Snapshot>,
}

impl Host {
    fn device_names(&self) -> Vec<&str> {
        let nodes = self.snapshots.iter().flat_map(|snapshot| &snapshot.nodes);
        let opened = nodes.flat_map(|node| &node.contexts).map(|context| &*context.device);
        let kernel = self.devices.iter().filter_map(|device| device.text("ifname"));
        let mut names: Vec<_> = kernel.chain(opened).chain(["shm", "tcp"]).collect();
        names.sort_unstable();
        names.dedup();
        names
    }

    fn rows(&self, kind: ResourceKind, with_the_kernels: bool) -> Result<Vec<Row>, Error> {
        let mut rows = Vec::new();
        let mut threads = owners::Threads::default();
        for device in self.devices.iter().filter(|_| with_the_kernels) {
            let mut objects = |kind| {
                let mut objects = kernel::objects(device, kind).map_err(kernel_error)?;
                objects.iter_mut().for_each(|row| threads.name_owner(row));
                Ok(objects)
            };
            rows.extend(join::device(kind, device, &self.snapshots, &mut objects)?);
        }
        let is_listed = |name: &str| self.devices.iter().any(|it| it.text("ifname") == Some(name));
        for snapshot in &self.snapshots {
            let own = snapshot.nodes.iter().flat_map(|node| owned::rows(kind, snapshot, node));
            let unlisted = |row: &Row| !row.text("ifname").is_some_and(is_listed);
            rows.extend(own.filter(|row| kind == ResourceKind::Conn || unlisted(row)));
        }
        Ok(rows)
    }
}

fn kernel_error(error: std::io::Error) -> Error {
    Error::os("list the kernel's RDMA objects over netlink", error)
}

fn invalid(message: impl fmt::Display) -> Error {
    Error::new(ErrorKind::InvalidInput, message)
}
