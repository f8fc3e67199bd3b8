//! What to do about a fault.

use crate::cluster::evidence::LinkLayer;
use crate::cluster::evidence::PortState;
use crate::cluster::judge::fault::{Basis, Detail, Fault, Gap, RailClue};
use crate::cluster::judge::graded::Graded;
use crate::cluster::survey::InUse;
use crate::cluster::verdict::{Cause, Grade, Part};
use crate::memory::advice;

use super::{drift, fabric, incast};

pub(super) const FIND_IT: &str =
    "Look for it with lspci. If it is there, see why its driver failed; if not, reseat or replace it.";
const RETEST: &str = "Remove the cause, then run `accept --retest` on this result.";

pub fn action(graded: &Graded, fault: &Fault) -> String {
    let is_of_device_memory = fault.part == Part::GpuPath && !matches!(fault.detail, Detail::Carried { .. });
    match fault.is_damage() && is_of_device_memory {
        true => advice::after_damage(graded.memory()).into(),
        false => {
            let is_incast = matches!(fault.first().detail, Detail::Incast(_));
            let usual = if is_incast { incast::action(is_on_infiniband(graded, fault)) } else { usual_action(fault) };
            let usual = if usual == RETEST && graded.evidence.settings.is_a_check {
                "Remove the cause, and check again."
            } else {
                usual
            };
            action_on_efa(graded, fault).unwrap_or(usual).into()
        }
    }
}

pub(super) fn is_on_infiniband(graded: &Graded, fault: &Fault) -> bool {
    let rail_of = |nic: &usize| &graded.fleet.rails[graded.rail_of(*nic)];
    fault.place.nics(graded.fleet).iter().all(|nic| rail_of(nic).link_layer == Some(LinkLayer::InfiniBand))
}

/// A tenant of AWS can reach no cable, switch or slot.
fn action_on_efa(graded: &Graded, fault: &Fault) -> Option<&'static str> {
    let is_on_efa = graded.fleet.rails.iter().all(|rail| rail.link_layer == Some(LinkLayer::Efa));
    let has_own_action =
        matches!(fault.detail, Detail::FailedCheck(_) | Detail::OverruledCheck(_) | Detail::Carried { .. });
    match (&fault.detail, fault.part) {
        _ if !is_on_efa || has_own_action || fault.grade == Grade::Untested || fault.is_a_change() => None,
        (Detail::NicMissing(_), _) => {
            Some("Launch the instance with all its EFA interfaces; it has only those that it was given.")
        }
        (Detail::FewerAccelerators { .. } | Detail::HiddenGpus(_), _) | (_, Part::GpuPath) => None,
        _ if fault.cause() == Cause::Dead => Some(
            "Check that the security group allows all traffic to and from itself, and that the instances share an \
             availability zone; then replace the instance.",
        ),
        (_, Part::Fabric) => Some("Check that the instances share a cluster placement group; then report them to AWS."),
        _ => Some("Stop and start the instance, or replace it, so that it gets other hardware; and report it to AWS."),
    }
}

fn usual_action<'a>(fault: &Fault<'a>) -> &'a str {
    const SHARED_UPLINK: &str =
        "Check what its NICs share: the uplinks of its PCIe switches, its memory population and its NUMA settings.";
    const WATCH_IT: &str = "Read the switch port's counters, and run a long --soak on this host and a few others.";
    if let Detail::Drift(found) = &fault.detail
        && let Some(action) = drift::action(found, fault.grade)
    {
        return action;
    }
    match (&fault.detail, fault.part) {
        (Detail::NotMeasured(Gap::HiddenLinks(_)), _) => {
            "Once the NICs are mended, run `accept --retest` on this result with no host or NIC left out."
        }
        (Detail::NotMeasured(Gap::InUse(InUse::Unknown)), _) => "Run nvidia-smi, and read what it says of the GPU.",
        (Detail::NotMeasured(Gap::InUse(_) | Gap::BesideAJob), _) => "Check it again when the node is idle.",
        (Detail::FailedCheck(check) | Detail::OverruledCheck(check), _) => &check.action,
        (Detail::Carried { open, .. }, _) => &open.finding.action,
        (Detail::Link(found), _) => fabric::action(found, fault.links.len()),
        (Detail::RailDownEverywhere, _) => {
            "Check the rail's switches. If the port is unused, leave it out with --exclude-nic."
        }
        (Detail::HiddenGpus(_), _) => {
            "Give the job every GPU of the node, and unset the variables that hide devices; else see the kernel's log."
        }
        (Detail::AlikeEverywhere(_), _) => {
            "Check what the hosts share: ACS, the IOMMU and the peer-memory module. Run `doctor` as root on one of them."
        }
        (Detail::RailMissesLimit { clue: RailClue::UnseenUplinks { .. }, .. }, _) => {
            "Test the path that jobs use, with --mem cuda or --mem rocm."
        }
        _ if fault.grade == Grade::Untested => RETEST,
        (Detail::FewerAccelerators { .. }, _) => {
            "Find the missing one with `devices` and lspci, and reseat or replace it."
        }
        (Detail::OtherCount { .. }, _) if fault.grade == Grade::Warn => {
            "See with `devices` which are not meant for jobs."
        }
        (Detail::NicMissing(_) | Detail::OtherCount { .. }, _) => FIND_IT,
        (Detail::GpuOffTheBus(_), _) => {
            "See the kernel's log, and power-cycle the host; then reseat or replace the GPU."
        }
        (Detail::PortNotActive(Some(PortState::Init | PortState::Armed)), _) => {
            "The link is up: see that a subnet manager reaches it."
        }
        (Detail::InLoopbackUnderLoad { .. }, _) => SHARED_UPLINK,
        (Detail::AlikeOnHost { first, .. }, _) if first.basis == Basis::Load => SHARED_UPLINK,
        (Detail::LoopbackWorksNowhere, _) => "Run `loopback` on one host to see why; some NICs need it turned on.",
        (Detail::ReachesOtherRail(_), _) => {
            "Its cable is swapped with another of this host's: plug each into its own rail."
        }
        (Detail::WithReferences { .. }, Part::Undetermined) => {
            "Swap its cable with a good NIC's: the fault follows the cable, or stays with the NIC."
        }
        (Detail::WithReferences { .. }, Part::Port) => {
            "Compare the port's state, address and routes with those of a host that passes."
        }
        (Detail::ComesAndGoes { .. } | Detail::SeenOnce(_) | Detail::AlwaysStalls { .. }, Part::Undetermined) => {
            WATCH_IT
        }
        (Detail::SlowUnderLoad(_), _) => {
            "Check the PCIe uplink that it shares with other NICs, and the uplinks of its switch."
        }
        (Detail::RailMissesLimit { clue: RailClue::PortsTooSlow(_), .. }, _) => {
            "Check the speed that the switch ports are set to, the kind of cable, and that the limit is right."
        }
        (Detail::RailMissesLimit { clue, .. }, _) if !matches!(clue, RailClue::OnlyTwoHosts) => {
            "Check what they share: switches, MTU, PFC, ECN, firmware and BIOS; and that the limit is right."
        }
        (Detail::RailLosesPackets, _) => {
            "Check PFC, ECN and the traffic class on NICs and switches, and test with that --tclass."
        }
        (Detail::Congested { .. }, _) => {
            "Look for oversubscribed or missing uplinks; if more --qps help, flows collide on them."
        }
        (Detail::AlikeOnRail { .. }, Part::Fabric) => {
            "Check the switch that they share on this rail, and its uplinks, before any of their cables."
        }
        (Detail::AlikeOnRail { .. }, _) => {
            "Check the rail's switches and the settings that all hosts share. \
             If the NIC is not meant for the fabric, leave it out with --exclude-nic."
        }
        (_, Part::Cable) => "Clean and reseat the cable at both ends; then replace it; then try another switch port.",
        (_, Part::Slot) => "Reseat the NIC and its riser, and check its PCIe link with `doctor`; then replace the NIC.",
        (_, Part::GpuPath) => {
            "Check ACS, the IOMMU and the PCIe link of the GPU beside this NIC: run `doctor` as root."
        }
        (_, Part::Port) => "Check the cable's seat and kind, and that the switch port is on and set to the same speed.",
        (_, Part::Host) => "Compare its BIOS, memory, PCIe layout and network settings with a host that passes.",
        (_, Part::Fabric) => {
            "Check the switches and their links: errors, missing uplinks, routing, congestion control."
        }
        (_, Part::Undetermined) => "Test it again together with hosts that are known to be good.",
    }
}
