//! Which of the kernel's rows are which of a node's objects.
//!
//! Verbs tell a program its QP numbers and its keys, but none of the kernel's other ids. So a QP
//! leads to its PD and that to its context, and the rest is matched within those. What is in doubt
//! is left as the kernel gave it.

use std::collections::HashMap;

use super::{ResourceKind, Row, Value, owned};
use crate::Error;
use crate::inspect::{NodeSnapshot, Snapshot};

/// The kernel's rows of one kind on one device, with what their owners say. `objects` lists them.
pub(super) fn device(
    kind: ResourceKind,
    device: &Row,
    snapshots: &[Snapshot],
    objects: &mut dyn FnMut(ResourceKind) -> Result<Vec<Row>, Error>,
) -> Result<Vec<Row>, Error> {
    let mut rows = objects(kind)?;
    let name = device.text("ifname").unwrap_or_default();
    let nodes = snapshots.iter().flat_map(|it| it.nodes.iter().map(move |node| (it, node)));
    let nodes: Vec<_> =
        nodes.filter(|(_, node)| node.contexts.iter().any(|it| it.device == name)).collect();
    let (mut qps, mut pds) = (Vec::new(), Vec::new());
    if !(nodes.is_empty() || rows.is_empty() || kind == ResourceKind::Qp) {
        (qps, pds) = (objects(ResourceKind::Qp)?, objects(ResourceKind::Pd)?);
    }
    for &(snapshot, node) in &nodes {
        let mut own = owned::rows(kind, snapshot, node);
        own.retain(|row| row.text("ifname") == Some(name));
        let process = Some(u64::from(snapshot.process.pid));
        if kind == ResourceKind::Qp {
            // A number may have passed to another process since the snapshot.
            let ours = |row: &&mut Row| row.number("process").is_none_or(|id| Some(id) == process);
            by_key(rows.iter_mut().filter(ours).collect(), own, |row| row.number("lqpn"));
            continue;
        }
        let alone = nodes.iter().filter(|(it, _)| it.process == snapshot.process).count() == 1;
        let its_only_pd = || only(pds.iter().filter(|pd| alone && pd.number("process") == process));
        let Some(pd) = pd_of_its_qps(node, name, &qps, &pds).or_else(its_only_pd) else { continue };
        let parent =
            if matches!(kind, ResourceKind::Cq | ResourceKind::Ctx) { "ctxn" } else { "pdn" };
        let within = rows.iter_mut().filter(|row| row.get(parent) == pd.get(parent));
        within_a_node(kind, within.collect(), own);
    }
    Ok(rows)
}

fn pd_of_its_qps<'a>(
    node: &NodeSnapshot,
    on: &str,
    qps: &[Row],
    pds: &'a [Row],
) -> Option<&'a Row> {
    let pdn = node.qps.iter().filter(|qp| qp.device == on).find_map(|own| {
        qps.iter().find(|qp| qp.number("lqpn") == Some(own.lqpn.into()))?.number("pdn")
    })?;
    pds.iter().find(|pd| pd.number("pdn") == Some(pdn))
}

fn within_a_node(kind: ResourceKind, mut rows: Vec<&mut Row>, own: Vec<Row>) {
    match kind {
        // They are made in order of worker, and numbered as they are made.
        ResourceKind::Cq if rows.len() == own.len() && in_their_first_order(&rows) => {
            let mut own = own;
            own.sort_by_key(|row| row.number("worker"));
            rows.sort_by_key(|row| row.number("cqn"));
            rows.into_iter().zip(own).for_each(|(row, own)| row.complete_from(own));
        }
        // One with no QP has the key zero, which serves if it is the only such.
        ResourceKind::Srq => by_key(rows, own, |row| match row.get("lqpn") {
            Some(Value::Ranges(ranges)) => ranges.iter().map(|range| *range.start()).min(),
            _ => Some(0),
        }),
        // Only an administrator is shown keys.
        ResourceKind::Mr if rows.iter().all(|row| row.get("lkey").is_some()) => {
            by_key(rows, own, |row| row.number("lkey"));
        }
        ResourceKind::Mr => by_key(rows, own, |row| row.number("mrlen")),
        _ => by_key(rows, own, |_| Some(0)),
    }
}

/// The control thread, whose name the kernel cuts short, makes a CQ only to replace a failed one.
fn in_their_first_order(cqs: &[&mut Row]) -> bool {
    cqs.len() == 1 || cqs.iter().all(|cq| cq.text("comm") != Some("verbline-contro"))
}

/// Joins each two rows that share a key which no other on either side has.
fn by_key(rows: Vec<&mut Row>, own: Vec<Row>, key: impl Fn(&Row) -> Option<u64>) {
    let mut groups = HashMap::<_, (Vec<_>, Vec<_>)>::new();
    rows.into_iter().for_each(|row| groups.entry(key(row)).or_default().0.push(row));
    own.into_iter().for_each(|row| groups.entry(key(&row)).or_default().1.push(row));
    groups.remove(&None);
    for (row, own) in groups.into_values().filter_map(|(a, b)| only(a).zip(only(b))) {
        row.complete_from(own);
    }
}

fn only<T>(items: impl IntoIterator<Item = T>) -> Option<T> {
    let mut items = items.into_iter();
    items.next().filter(|_| items.next().is_none())
}
