//! `verbline devices`: a paragraph for each device.

use std::env;
use std::fmt::Display;
use std::net::IpAddr;

use verbline::Worker;
use verbline::fabric::{Device, Inventory, Limits, Port, Survey};

use crate::failure::{Failure, Result, note};
use crate::table::{self, Table, escaped};
use crate::units::parse_device;

#[derive(clap::Args)]
pub struct Args {
    /// Show only this device
    #[arg(long, value_name = "NAME[:PORT]", value_parser = Named::parse)]
    device: Option<Named>,

    /// Choose this entry of each GID table
    #[arg(long, value_name = "N")]
    gid_index: Option<u8>,

    /// Choose GIDs for a peer that this host reaches from its own address IP
    #[arg(long, value_name = "IP")]
    near: Option<IpAddr>,

    /// Print one JSON object
    #[arg(long, short)]
    json: bool,
}

/// A device, or one of its ports.
#[derive(Clone)]
pub struct Named {
    pub name: String,
    pub port: Option<u8>,
}

impl Named {
    /// Takes iproute2's `NAME/PORT` too.
    pub fn parse(text: &str) -> Result<Self, &'static str> {
        parse_device(&text.replacen('/', ":", 1)).map(|(name, port)| Self { name, port })
    }

    /// Fails unless the host has it.
    pub fn check(&self) -> Result<()> {
        self.narrow(&mut Survey::new().run())
    }

    fn narrow(&self, Inventory { devices, problems, .. }: &mut Inventory) -> Result<()> {
        let Self { name, port } = self;
        let names = joined(devices.iter().map(|device| &device.name), " or ");
        devices.retain(|device| device.name == *name);
        let Some(device) = devices.first_mut() else {
            let why = problems.iter().find(|it| it.device.as_ref().is_none_or(|it| it == name));
            return Err(Failure::new(match why {
                Some(why) => format!("there is no usable device {name:?}, only {names}: {why}"),
                None => format!("there is no device {name:?}; use {names}"),
            }));
        };
        problems.clear();
        let numbers = joined(device.ports.iter().map(|port| port.number), " or ");
        device.ports.retain(|each| port.is_none_or(|number| number == each.number));
        match port {
            Some(port) if device.ports.is_empty() => {
                Err(Failure::new(format!("{name} has no port {port}; use port {numbers}")))
            }
            _ => Ok(()),
        }
    }
}

pub fn run(args: &Args) -> Result<()> {
    // A mistake in another setting must not hide the devices.
    let steering = ["VERBLINE_DEVICE", "VERBLINE_GID_INDEX"];
    let variables = env::vars_os().filter(|(name, _)| steering.iter().any(|it| name == it));
    let mut survey = Survey::of(&Worker::builder().environment(variables))?;
    survey = args.near.into_iter().fold(survey, Survey::near);
    survey = args.gid_index.into_iter().fold(survey, Survey::gid_index);
    let mut inventory = survey.run();
    if let Some(named) = &args.device {
        named.narrow(&mut inventory)?;
    }
    if args.json {
        return table::print(table::json(&inventory));
    }
    table::print(inventory.devices.iter().map(paragraph).collect::<Vec<_>>().join("\n"))?;
    inventory.problems.iter().for_each(|problem| note(format_args!("note: {}", escaped(problem))));
    Ok(())
}

fn joined(items: impl IntoIterator<Item = impl Display>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Labelled lines, each of those parts that are known.
struct Facts(Table);

impl Facts {
    fn line(&mut self, label: &str, parts: impl IntoIterator<Item = Option<String>>) {
        let text = joined(parts.into_iter().flatten(), ", ");
        if !text.is_empty() {
            self.0.row([label, &text]);
        }
    }
}

fn named(name: &str, value: Option<impl Display>) -> Option<String> {
    value.map(|value| format!("{name} {value}"))
}

fn paragraph(device: &Device) -> String {
    let mut facts = Facts(Table::default().indented(2));
    facts.line("GUIDs", [named("node", device.node_guid), named("system", device.sys_image_guid)]);
    let vendor = device.vendor_id.map(|id| format!("vendor {id:#06x}"));
    let (part, firmware) = (device.vendor_part_id, device.firmware.as_ref());
    let numa_node = named("NUMA node", device.numa_node);
    facts.line("hardware", [vendor, named("part", part), named("firmware", firmware)]);
    facts.line("near", [numa_node, named("cores", device.local_cpus.as_ref())]);
    let has = |name, has| named(name, Some(if has { "yes" } else { "no" }));
    let Device { xrc, srq, multicast, .. } = *device;
    facts.line("supports", [has("XRC", xrc), has("SRQ", srq), has("multicast", multicast)]);
    limits(&mut facts, &device.limits);
    device.ports.iter().for_each(|each| port(&mut facts, each));
    format!("{} (transport {})\n{}", escaped(&device.name), device.transport, facts.0)
}

fn limits(facts: &mut Facts, limits: &Limits) {
    let count = |name, limit: Option<u32>| named(name, limit);
    let Limits { max_qp_wr, max_qp_rd_atom, max_cqe, max_srq_wr, .. } = *limits;
    let qps = [
        count("max_qp", limits.max_qp),
        count("max_qp_wr", Some(max_qp_wr)),
        count("max_sge", limits.max_sge),
        count("max_qp_rd_atom", Some(max_qp_rd_atom)),
    ];
    facts.line("limits", qps);
    let queues = [
        count("max_cq", limits.max_cq),
        count("max_cqe", Some(max_cqe)),
        count("max_srq", limits.max_srq),
        count("max_srq_wr", Some(max_srq_wr)),
    ];
    facts.line("", queues);
    let size = limits.max_mr_size.map(|size| format!("max_mr_size {size:#x}"));
    facts.line("", [count("max_mr", limits.max_mr), size, count("max_pd", limits.max_pd)]);
    facts.line("", [count("max_ah", limits.max_ah), count("max_mcast_grp", limits.max_mcast_grp)]);
}

fn port(facts: &mut Facts, port: &Port) {
    let chosen = |chosen: bool| chosen.then(|| "chosen".to_owned());
    let (state, link_layer) = (port.state.to_string(), port.link_layer.to_string());
    let heading = [Some(state), port.physical_state.clone(), Some(link_layer), port.netdev.clone()];
    facts.line(&format!("port {}", port.number), heading.into_iter().chain([chosen(port.chosen)]));
    facts.line("  unusable", [port.unusable.clone()]);
    let mtus = [named("active", Some(port.active_mtu)), named("max", Some(port.max_mtu))];
    facts.line("  MTU", mtus);
    let speed = port.megabits_per_sec.map(|rate| format!("{} Gb/s", f64::from(rate) / 1e3));
    facts.line("  speed", [speed, port.lanes.map(|lanes| format!("{lanes}X"))]);
    facts.line("  LID", [port.lid.map(|lid| lid.to_string()), named("manager", port.sm_lid)]);
    for entry in &port.pkeys {
        let member = if entry.pkey & 0x8000 == 0 { "limited member" } else { "full member" };
        let parts = [format!("{:#06x}", entry.pkey), member.to_owned()];
        facts.line(&format!("  P_Key {}", entry.index), parts.map(Some));
    }
    for entry in &port.gids {
        let (gid, kind) = (entry.gid.to_string(), entry.kind.to_string());
        let parts = [Some(gid), Some(kind), entry.netdev.clone(), chosen(entry.chosen)];
        facts.line(&format!("  GID {}", entry.index), parts);
    }
}
