//! What `check` has in place of the rules between hosts.

use super::inventory::{absence, shortfall};
use crate::cluster::evidence::Kind;
use crate::cluster::judge::Analysis;
use crate::cluster::judge::baseline::Baseline;
use crate::cluster::judge::fault::{Detail, Drift, Fault, Faults, Gap, Sighting};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{GradedMeasurement, Symptom};
use crate::cluster::judge::thresholds::LEAST_LOOPBACK_SHARE;
use crate::cluster::schedule::{self, Flow};
use crate::cluster::survey::{InUse, SurveyedPort};
use crate::cluster::verdict::{Cause, Grade, Part};
use crate::machine::ceiling::PCIE_PAYLOAD_SHARE;
use crate::machine::pairing::Distance;

/// A port under `--expect-gbps`, and a loopback that is far under its port although no NIC of the node is faster.
pub fn far_under_the_port<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let of_nic = |nic: usize| {
        let port = graded.fleet.nics[nic].port.as_ref()?;
        if let Some(own) = shortfall(port.link.rate_gbps, graded.limits) {
            return Some(Fault::of_nic(nic, Grade::Fail, Part::Port, Detail::PortUnderLimit(own)));
        }
        let (flow, seen) = far_too_slow(graded, nic)?;
        let also_alone = graded.loopbacks_through(nic, flow.memory, flow.gpu).any(GradedMeasurement::is_alone);
        let part = if flow.memory == Kind::Host { Part::Slot } else { Part::GpuPath };
        let detail = Detail::InLoopback { seen, memory: Some(flow.memory), also_alone };
        Some(Fault { gpu: flow.gpu, ..Fault::of_nic(nic, Grade::Fail, part, detail) })
    };
    graded.nics().filter(|nic| !faults.has_failed(*nic)).filter_map(of_nic).collect()
}

/// NICs that share their way to memory are slow together, and sound.
pub(in crate::cluster) fn loopbacks_to_confirm(Analysis { graded, faults }: &Analysis) -> Vec<Flow> {
    let open = graded.nics().filter(|nic| !faults.has_failed(*nic));
    let slow = open.filter(|nic| far_too_slow(graded, *nic).is_some());
    slow.flat_map(|nic| schedule::loopbacks(graded.fleet, nic, graded.memory())).collect()
}

fn far_too_slow<'a>(graded: &Graded<'a>, nic: usize) -> Option<(Flow, Sighting<'a>)> {
    let of_flow = |flow: Flow| {
        let expected = graded.expected_gbps(graded.rail_of(nic))?;
        let expected =
            graded.limits.expect_gbps.unwrap_or(expected.min(graded.narrowest_gbps(&flow) * PCIE_PAYLOAD_SHARE));
        let baseline = Baseline::for_lone_loopback(expected, share(graded, &flow)?, graded.limits);
        let loopbacks = graded
            .loopbacks_through(nic, flow.memory, flow.gpu)
            .filter_map(|it| Some((it.reading().gbps?, it.measurement)));
        let (gbps, measurement) = loopbacks.max_by(|a, b| a.0.total_cmp(&b.0))?;
        (!baseline.allows(gbps)).then_some((flow, Sighting { measurement, symptom: Symptom::Slow, baseline }))
    };
    schedule::loopbacks(graded.fleet, nic, graded.memory()).find_map(of_flow)
}

/// Of the expected rate, what the loopback must reach. Nothing is known of a software NIC or of a GPU beyond a CPU.
fn share(graded: &Graded, flow: &Flow) -> Option<f64> {
    let is_software = graded.evidence.hosts[graded.host_of(flow.from)].emulated.is_some();
    let is_near = flow.gpu_at(graded.fleet, flow.from).is_none_or(|gpu| gpu.distance == Distance::Switch);
    match graded.limits.expect_gbps {
        // The port's rate is for the memory that jobs use.
        Some(_) if flow.memory == graded.memory() => Some(1.0),
        _ => (is_near && !is_software).then_some(LEAST_LOOPBACK_SHARE),
    }
}

/// A NIC passes only once each of its loopbacks has run in full.
pub fn without_a_whole_test<'a>(graded: &Graded<'a>, faults: &Faults<'a>) -> Vec<Fault<'a>> {
    let of_nic = |nic: usize| {
        let was_run = |flow: Flow| graded.loopbacks_through(nic, flow.memory, flow.gpu).any(|it| !it.is_void());
        let gap = match graded.fleet.nics[nic].port.as_ref()?.in_use {
            Some(why) => Gap::InUse(why),
            None if schedule::loopbacks(graded.fleet, nic, graded.memory()).all(was_run) => return None,
            None => Gap::RunEndedEarly,
        };
        Some(Fault::of_nic(nic, Grade::Untested, Part::Undetermined, Detail::NotMeasured(gap)))
    };
    let is_open =
        |nic: &usize| !faults.has_failed(*nic) && absence(&graded.evidence.hosts[graded.host_of(*nic)]).is_none();
    graded.nics().filter(is_open).filter_map(of_nic).collect()
}

/// A job on any GPU takes CPUs and memory bandwidth, and traffic takes the PCIe links that its NIC shares with others.
pub(in crate::cluster::judge) fn withdraw_beside_a_job(graded: &Graded, faults: &mut Faults) {
    let ports = || graded.fleet.nics.iter().filter_map(|nic| nic.port.as_ref());
    let busy = Vec::from_iter(ports().filter(|port| port.in_use.is_some()));
    let is_of_speed = |fault: &Fault| {
        matches!(fault.cause(), Cause::Slow | Cause::Late | Cause::Congestion)
            || matches!(fault.detail, Detail::Drift(Drift::Slower(_)))
    };
    for (nic, own) in faults.by_nic.iter_mut().enumerate() {
        let Some(port) = &graded.fleet.nics[nic].port else { continue };
        let slows_it = |other: &&SurveyedPort| {
            other.in_use != Some(InUse::Traffic) || other.host_route.iter().any(|link| port.host_route.contains(link))
        };
        if busy.iter().any(slows_it) && own.iter().any(is_of_speed) {
            own.retain(|fault| !is_of_speed(fault));
            own.push(Fault::of_nic(nic, Grade::Untested, Part::Undetermined, Detail::NotMeasured(Gap::BesideAJob)));
            own.sort_by_key(|fault| std::cmp::Reverse(fault.weight()));
        }
    }
}
