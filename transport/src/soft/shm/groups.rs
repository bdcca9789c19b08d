//! Who is in a multicast group, with no file and no daemon to say so.
//!
//! Each member listens on an abstract socket, its door, whose name says who it is. The kernel's
//! list of sockets is then the list of members, and a dead process drops out of it by itself.
//! Whoever changes the list knocks on every door, to have the others read it again.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use rustix::event::{PollFd, PollFlags, Timespec, poll};

use super::socket::{Listener, Socket, full_name};
use crate::device::{Gid, QpNumber};
use crate::soft::adapter::Claim;
use crate::soft::multicast::{Member, Subscriber, Ticket};

/// How long a joiner waits for the others to notice it. One that is slower misses it for longer.
const PATIENCE: Duration = Duration::from_millis(50);
/// Knocks answered at a time, so that a peer that never stops cannot hold the caller.
const MAX_KNOCKS: usize = 4096;

#[derive(Debug)]
struct Joined {
    group: Gid,
    door: Listener,
    subscriber: Subscriber,
    members: Vec<Member>,
}

/// The memberships of one port.
#[derive(Debug, Default)]
pub(super) struct Groups(Mutex<BTreeMap<Ticket, Joined>>);

impl Groups {
    /// `watch` must arrange for [`answer_knocks`](Self::answer_knocks) when the door is readable.
    pub fn join(
        self: &Arc<Self>,
        group: Gid,
        member: Member,
        subscriber: Subscriber,
        watch: impl FnOnce(BorrowedFd<'_>) -> io::Result<()>,
    ) -> io::Result<Claim> {
        let door = Listener::bind(door_name(group, member))?;
        let others = knock(group, member.port)?;
        watch(door.as_fd())?;
        let joined = Joined { group, door, subscriber, members: Vec::new() };
        self.0.lock().insert(member.ticket, joined);
        self.answer_knocks();
        let deadline = Instant::now() + PATIENCE;
        for other in &others {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
            let _ = poll(&mut [PollFd::new(other, PollFlags::IN)], Some(&left.unwrap_or_default()));
        }
        Ok(Box::new(Place { groups: Arc::clone(self), group, member }))
    }

    /// Hanging up is the answer, and comes once the engines have the new lists.
    pub fn answer_knocks(&self) {
        let mut knocks = Vec::new();
        for joined in self.0.lock().values() {
            let accepted = (0..MAX_KNOCKS).map_while(|_| match joined.door.accept() {
                Err(error) if error.kind() != io::ErrorKind::PermissionDenied => None,
                knock => Some(knock.ok()),
            });
            knocks.extend(accepted.flatten());
        }
        self.refresh();
    }

    pub fn refresh(&self) {
        let mut all = self.0.lock();
        if all.is_empty() {
            return;
        }
        let doors = match doors() {
            Ok(doors) => doors,
            Err(error) => return tracing::warn!(%error, "cannot list multicast members"),
        };
        for joined in all.values_mut() {
            let members: Vec<_> = members_of(joined.group, &doors).collect();
            if members != joined.members {
                joined.members.clone_from(&members);
                (joined.subscriber.0)(members);
            }
        }
    }
}

#[derive(Debug)]
struct Place {
    groups: Arc<Groups>,
    group: Gid,
    member: Member,
}

impl Drop for Place {
    fn drop(&mut self) {
        let left = self.groups.0.lock().remove(&self.member.ticket);
        drop(left);
        self.groups.refresh();
        // Those who miss this only send copies that are dropped.
        let _ = knock(self.group, self.member.port);
    }
}

/// Knocks on the doors of other ports' members.
fn knock(group: Gid, own_port: Gid) -> io::Result<Vec<Socket>> {
    let doors = doors()?;
    let others = members_of(group, &doors).filter(|member| member.port != own_port);
    Ok(others.filter_map(|member| Socket::dial(door_name(group, member)).ok()).collect())
}

/// Any user can bind a door's name, and each costs a sender a failed dial, though no data.
const MAX_MEMBERS: usize = 1024;

fn members_of(group: Gid, doors: &BTreeSet<(Gid, Member)>) -> impl Iterator<Item = Member> {
    doors.iter().filter(move |door| door.0 == group).map(|door| door.1).take(MAX_MEMBERS)
}

/// In hexadecimal, to fit the 107 bytes of a socket's name.
fn door_name(group: Gid, Member { port, qp, ticket }: Member) -> String {
    let [group, port] = [group, port].map(|gid| u128::from_be_bytes(gid.0));
    format!("g/{group:x}/{port:x}/{:x}/{:x}", qp.get(), ticket.0)
}

fn parse_door(fields: &str) -> Option<(Gid, Member)> {
    let mut fields = fields.split('/').map(|field| u128::from_str_radix(field, 16).ok());
    let mut next = || fields.next().flatten();
    let (group, port) = (Gid(next()?.to_be_bytes()), Gid(next()?.to_be_bytes()));
    Some((
        group,
        Member { port, qp: QpNumber::new(next()? as u32), ticket: Ticket(next()? as u32) },
    ))
}

fn doors() -> io::Result<BTreeSet<(Gid, Member)>> {
    let prefix = format!(" @{}", full_name("g/"));
    let mut doors = BTreeSet::new();
    // The list is no snapshot: one pass can skip a socket when another is closed meanwhile.
    for _ in 0..2 {
        let list = std::fs::read("/proc/net/unix")?;
        let list = String::from_utf8_lossy(&list);
        doors.extend(list.lines().filter_map(|line| parse_door(line.split_once(&prefix)?.1)));
    }
    Ok(doors)
}
