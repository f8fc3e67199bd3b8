//! Whether the NICs are there, can be opened and are up, and whether they have counted errors.

use super::Health::{Fail, Unknown, Warn};
use super::{Check, CheckId, Observation, Scope, Subject, found, ok};
use crate::machine::counters::{Class, Snapshot, class_of};
use crate::machine::nic::Nic;
use crate::machine::port::Port;
use crate::machine::probe::Probe;
use crate::machine::sysfs::Folder;
use crate::verbs::{LinkLayer, PortState};

/// A link goes down once or twice with each restart of its switch.
const MOST_FLAPS: u64 = 4;

impl Scope<'_> {
    /// A check of each port for which `look` has a finding.
    pub(super) fn of_ports(&self, id: CheckId, look: impl Fn(&Nic, &Port) -> Option<Observation>) -> Vec<Check> {
        let ports = self.nics.iter().flat_map(|nic| nic.ports.iter().map(move |port| (*nic, port)));
        ports
            .filter_map(|(nic, port)| {
                Some(look(nic, port)?.about(id.clone(), Subject::Port(nic.name.clone(), port.number)).for_nic(nic))
            })
            .collect()
    }
}

pub fn drivers(scope: &Scope, probe: &Probe) -> Vec<Check> {
    let sysfs = &scope.machine.sysfs;
    let access = |nic: &&Nic| {
        let finding = match probe.device(&nic.name) {
            Some(Ok(_)) => ok("libibverbs opens it"),
            Some(Err(error)) => found(Fail, error.to_string(), "in a container, pass /dev/infiniband in"),
            None if !sysfs.is_live() => {
                found(Unknown, "libibverbs does not list it", "run this on the machine that SYSFS_PATH describes")
            }
            None => found(
                Fail,
                format!(
                    "the kernel has it and libibverbs does not list it{}",
                    probe.verbs_absent.as_ref().map_or(String::new(), |why| format!(" ({why})"))
                ),
                "install its provider (ibverbs-providers, or the vendor's to match the driver), run `modprobe ib_uverbs`, and in a container pass /dev/infiniband in",
            ),
        };
        finding.about(CheckId::Verbs, Subject::Nic(nic.name.clone())).for_nic(nic)
    };
    // Any InfiniBand controller, and any of Mellanox's Ethernet ones, can do RDMA.
    let can_do_rdma = |folder: &Folder| match folder.number("class").map(|class| class >> 8) {
        Some(0x0207) => true,
        Some(0x0200) => folder.number("vendor") == Some(0x15b3),
        _ => false,
    };
    let has_device = |address: String| {
        scope.machine.nics.iter().any(|nic| nic.function.as_ref().is_some_and(|it| it.address == address))
    };
    let idle = sysfs
        .root
        .join("bus/pci/devices")
        .children()
        .filter(|folder| can_do_rdma(folder) && !has_device(folder.name()))
        .map(|folder| {
            let action =
                "load its RDMA driver (such as mlx5_ib), enable RDMA in its firmware, and see the kernel's log";
            found(Warn, "this NIC is on the bus and has no RDMA device", action)
                .about(CheckId::Driver, Subject::Function(folder.name()))
        });
    let none = scope.machine.nics.is_empty().then(|| {
        let action = "load the NIC's RDMA driver; in a container, pass /dev/infiniband and /sys/class/infiniband in";
        found(Fail, "neither the kernel nor libibverbs lists an RDMA device", action)
            .about(CheckId::Port, Subject::Host)
    });
    scope.nics.iter().map(access).chain(idle).chain(none).collect()
}

pub fn states(scope: &Scope) -> Vec<Check> {
    let portless = scope.nics.iter().filter(|nic| nic.ports.is_empty());
    let portless = portless.map(|nic| {
        found(Unknown, "its ports cannot be read", "mount sysfs whole")
            .about(CheckId::Port, Subject::Nic(nic.name.clone()))
            .for_nic(nic)
    });
    let checks = scope.of_ports(CheckId::Port, |nic, port| {
        let physical = nic
            .port_folder(port.number)
            .text("phys_state")
            .map_or(String::new(), |state| format!(" (physical state {state})"));
        Some(match port.state {
            None => found(Unknown, "its state cannot be read", "mount sysfs whole, or let libibverbs open it"),
            Some(PortState::Active) => active(scope, nic, port),
            Some(state @ (PortState::Init | PortState::Armed)) => found(
                Fail,
                format!("the link is up and the port is {state}"),
                "start a subnet manager, or check that it reaches this port",
            ),
            // The second port of a card often has no cable, by design.
            Some(state) if has_active_twin(scope, nic) => found(
                Warn,
                format!("it is {state}{physical}, and another port of its card is active"),
                "if it should be in use, check its cable and switch port",
            ),
            Some(state) => found(
                Fail,
                format!("it is {state}{physical}"),
                "check the cable and the switch port, and on Ethernet `ip link set up`",
            ),
        })
    });
    checks.into_iter().chain(portless).collect()
}

fn has_active_twin(scope: &Scope, nic: &Nic) -> bool {
    let card = |nic: &Nic| {
        nic.function
            .as_ref()
            .and_then(|it| it.address.rsplit_once('.'))
            .map_or(nic.name.clone(), |(card, _)| card.into())
    };
    let mut twins = scope.machine.nics.iter().filter(|other| card(other) == card(nic));
    twins.any(|twin| twin.ports.iter().any(Port::is_active))
}

fn active(scope: &Scope, nic: &Nic, port: &Port) -> Observation {
    if port.link_layer == Some(LinkLayer::InfiniBand)
        && nic.port_folder(port.number).number("pkeys/0").is_some_and(|key| key & 0x7fff == 0)
    {
        return found(
            Warn,
            "its partition table has no key at index 0",
            "have the subnet manager give it a partition, or use --pkey-index",
        );
    }
    let Some(rate) = port.rate_gbps else { return ok("active, at an unknown rate") };
    let model =
        |nic: &Nic| (nic.folder.text("board_id"), nic.function.as_ref().and_then(|it| it.folder.number("device")));
    let alike = scope.machine.nics.iter().filter(|other| model(other) == model(nic)).flat_map(|other| &other.ports);
    let rates: Vec<f64> = alike
        .filter(|other| other.may_be_up() && other.link_layer == port.link_layer)
        .filter_map(|other| other.rate_gbps)
        .collect();
    // A port that trains low loses a speed step or its lanes; one that is slower still is on another network.
    let faster: Vec<f64> = rates.iter().copied().filter(|other| *other > rate && *other <= 4.0 * rate).collect();
    match faster.first().filter(|_| 2 * faster.len() >= rates.len()) {
        Some(usual) => found(
            Warn,
            format!("it runs at {rate} Gb/s, and {} like it at {usual}", faster.len()),
            "check its cable, and the speeds that the switch port allows",
        ),
        None => ok(format!("active at {rate} Gb/s")),
    }
}

/// Counters only tell of the time since the driver was loaded, so they warn and never fail.
pub fn history(scope: &Scope) -> Vec<Check> {
    let of_classes = |id: CheckId, classes: &[Class], action: &str| {
        scope.of_ports(id, |nic, port| {
            let Snapshot(counters) = Snapshot::read(&scope.machine.sysfs, nic, port.number);
            let counters: Vec<_> = counters
                .into_iter()
                .filter(|(name, _)| class_of(name).is_some_and(|class| classes.contains(&class)))
                .collect();
            let usual =
                |name: &str| if name.contains("link_down") || name.contains("carrier") { 2 * MOST_FLAPS } else { 0 };
            let counted = |(name, value): &(String, Option<u64>)| {
                value.filter(|value| *value > usual(name)).map(|value| format!("{name} {value}"))
            };
            let risen: Vec<String> = counters.iter().filter_map(counted).collect();
            let unread: Vec<&str> =
                counters.iter().filter(|(_, value)| value.is_none()).map(|(name, _)| name.as_str()).collect();
            Some(match (&risen[..], &unread[..]) {
                _ if counters.is_empty() => {
                    found(Unknown, "the port has no such counters", "use the vendor's tools, or `ethtool -S`")
                }
                ([], []) => ok("none counted"),
                ([], _) => found(
                    Unknown,
                    format!("unreadable or at their maximum: {}", unread.join(", ")),
                    "reset them with the vendor's tools",
                ),
                _ => found(Warn, format!("since the driver was loaded: {}", risen.join(", ")), action),
            })
        })
    };
    [
        of_classes(
            CheckId::LinkErrors,
            &[Class::Link],
            "see whether they rise during a run; if so clean, reseat or swap the cable",
        ),
        of_classes(
            CheckId::PacketLoss,
            &[Class::Retransmit],
            "see whether they rise during a run; if so check PFC and ECN on the NICs and switches",
        ),
    ]
    .concat()
}
