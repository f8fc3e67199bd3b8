//! Loopback never touches the cable, so what is wrong with it lies inside the host.

use crate::cluster::evidence::{Code, Kind};
use crate::cluster::fleet::FleetNic;
use crate::cluster::judge::fault::{Basis, Detail, Fault, Faults, Place};
use crate::cluster::judge::graded::{Graded, Measurements};
use crate::cluster::judge::measurement::{Flaw, GradedMeasurement, Symptom, typical};
use crate::cluster::judge::thresholds::NICS_WITHOUT_LOOPBACK;
use crate::cluster::schedule::Flow;
use crate::cluster::verdict::{Grade, Part};

/// A flaw on host memory is the slot's.
pub fn on_host_memory<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let nics = nics_with_loopback(graded);
    let of_nic = |nic: usize| of_loopback(graded, &Flow::new(nic, nic, Kind::Host), nics[nic]);
    graded.nics().filter_map(of_nic).collect()
}

/// A flaw that host memory does not have is the GPU path's.
pub fn on_device_memory<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let memory = graded.memory();
    let nics = nics_with_loopback(graded);
    // The GPU of a NIC that is down or missing falls to a farther one, whose path to it is not meant to be used.
    let is_whole = |host: usize| graded.fleet.nics[graded.fleet.by_host[host].clone()].iter().all(FleetNic::is_up);
    let flows =
        graded.nics().flat_map(|nic| graded.gpus(nic).map(move |gpu| Flow { gpu, ..Flow::new(nic, nic, memory) }));
    let meant = flows.filter(|flow| flow.gpu == 0 || is_whole(graded.host_of(flow.from)));
    meant.filter_map(|flow| of_loopback(graded, &flow, nics[flow.from])).collect()
}

fn of_loopback<'a>(graded: &Graded<'a>, flow: &Flow, figures_tell: bool) -> Option<Fault<'a>> {
    let fault = damage(graded, flow).or_else(|| figures_tell.then(|| flaw(graded, flow))?)?;
    Some(Fault { gpu: flow.gpu, ..fault })
}

/// Every NIC of a rail is dead in loopback, which is a setting and not so many bad slots.
pub fn works_nowhere<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let fault = |rail| {
        let place = Place::Fabric { rail: Some(rail), nics: Vec::new() };
        Fault::new(place, Grade::Warn, Part::Undetermined, Detail::LoopbackWorksNowhere)
    };
    graded.rails().filter(|rail| has_no_loopback(graded, *rail)).map(fault).collect()
}

fn has_no_loopback(graded: &Graded, rail: usize) -> bool {
    let is_dead = |nic: &&usize| graded.loopbacks(**nic, Kind::Host).any(|loopback| loopback.shows(Symptom::Dead));
    !graded.loopback_baseline(rail, Kind::Host).is_measured()
        && graded.fleet.rails[rail].nics.iter().filter(is_dead).count() >= NICS_WITHOUT_LOOPBACK
}

/// By NIC, whether its loopback's figures and errors say anything of it.
fn nics_with_loopback(graded: &Graded) -> Vec<bool> {
    let rails: Vec<bool> = graded.rails().map(|rail| !has_no_loopback(graded, rail)).collect();
    graded.nics().map(|nic| rails[graded.rail_of(nic)] && !graded.is_lost(nic)).collect()
}

/// What accelerator memory adds can only be told when host memory is in order, or at least better.
fn part(graded: &Graded, &Flow { from: nic, memory, gpu, .. }: &Flow) -> Option<Part> {
    if memory == Kind::Host {
        return Some(Part::Slot);
    }
    let on = |memory| graded.loopbacks_through(nic, memory, if memory == Kind::Host { 0 } else { gpu });
    let only_warns = |memory| mildest_grade(on(memory)) == Some(Grade::Warn);
    (on(Kind::Host).any(GradedMeasurement::is_clean) || only_warns(Kind::Host) && !only_warns(memory))
        .then_some(Part::GpuPath)
}

fn mildest_grade<'g, 'a: 'g>(measurements: impl Measurements<'g, 'a>) -> Option<Grade> {
    measurements.filter_map(|graded| Some(graded.flaw()?.grade)).min()
}

fn damage<'a>(graded: &Graded<'a>, flow @ &Flow { from: nic, memory, gpu, .. }: &Flow) -> Option<Fault<'a>> {
    let damaged = graded.loopbacks_through(nic, memory, gpu).find(|loopback| loopback.shows(Symptom::Corrupt))?;
    let part = part(graded, flow);
    let seen = graded.sighting(damaged, Flaw::fail(Symptom::Corrupt));
    let detail = Detail::InLoopback { seen, memory: part.map(|_| memory), also_alone: false };
    Some(Fault::of_nic(nic, Grade::Fail, part.unwrap_or(Part::Slot), detail))
}

fn flaw<'a>(graded: &Graded<'a>, flow @ &Flow { from: nic, memory, gpu, .. }: &Flow) -> Option<Fault<'a>> {
    let part = part(graded, flow)?;
    let loopbacks = || graded.loopbacks_through(nic, memory, gpu);
    if loopbacks().any(|loopback| loopback.is_clean() && loopback.is_under_load()) {
        return None;
    }
    let Some((flawed, flaw)) = typical(loopbacks()) else { return unmeasured(graded, flow, part) };
    let seen = graded.sighting(flawed, flaw);
    let basis = if flaw.symptom == Symptom::Dead { Basis::Unusable } else { Basis::Own };
    if let Some(unloaded) = loopbacks().find(|loopback| loopback.is_clean()) {
        let is_of_load = flaw == Flaw::fail(Symptom::Slow) && unloaded.is_clearly_better(flawed, Symptom::Slow);
        let detail = Detail::InLoopbackUnderLoad { seen, memory };
        return is_of_load.then(|| Fault::of_nic(nic, Grade::Fail, Part::Host, detail).basis(Basis::Load));
    }
    // One figure a little under the median is noise.
    if flaw.grade == Grade::Warn && loopbacks().count() == 1 {
        return None;
    }
    let part = if flawed.has_port_error() { Part::Port } else { part };
    let also_alone = part != Part::Port && loopbacks().any(GradedMeasurement::is_alone);
    Some(
        Fault::of_nic(nic, flaw.grade, part, Detail::InLoopback { seen, memory: Some(memory), also_alone })
            .basis(basis),
    )
}

/// Accelerator memory that works on the rest of the rail and not here is a fault; anything else is the software's.
fn unmeasured<'a>(graded: &Graded<'a>, &Flow { from: nic, memory, gpu, .. }: &Flow, part: Part) -> Option<Fault<'a>> {
    let loopbacks = || graded.loopbacks_through(nic, memory, gpu);
    let last = loopbacks().last().filter(|_| loopbacks().all(GradedMeasurement::is_void))?;
    // On a node in service, a job may hold the GPU's memory, or in exclusive mode the whole GPU, and a
    // runtime may take longer to start than a check waits.
    let is_a_check = graded.evidence.settings.is_a_check;
    let (grade, part) = match (part, last.reading().code()) {
        (_, Some(Code::Memory | Code::NoDevice)) if is_a_check => (Grade::Untested, Part::Host),
        (Part::GpuPath, Some(Code::Registration)) if is_a_check => (Grade::Fail, part),
        (Part::GpuPath, _) if !is_a_check && graded.baseline(last).is_measured() => (Grade::Fail, part),
        _ => (Grade::Untested, Part::Host),
    };
    Some(
        Fault::of_nic(nic, grade, part, Detail::LoopbackUnmeasured { memory, error: last.error() })
            .basis(Basis::Unusable),
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::cluster::evidence::{Code, Reading};
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    #[test]
    fn a_slow_loopback_is_the_slots_unless_it_is_fine_alone() {
        let mut cluster = Cluster::sound(4, 2);
        assert_eq!(cluster.found_by(on_host_memory), NOTHING);
        cluster.set(|flow| flow.is_loopback_of((1, 0)), at(200.0));
        assert_eq!(cluster.found_by(on_host_memory), ["fail 1.0 slot slow"]);
        cluster.retest((1, 0), (1, 0), at(392.0));
        assert_eq!(cluster.found_by(on_host_memory), ["fail 1.0 host congestion"]);
    }

    #[test]
    fn loopback_that_is_far_under_the_ports_rate_everywhere_is_sound() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| flow.from == flow.to, at(190.0));
        cluster.set(|flow| flow.is_loopback_of((1, 0)), at(178.0));
        assert_eq!(cluster.found_by(on_host_memory), NOTHING);
    }

    #[test]
    fn device_memory_is_blamed_only_where_host_memory_is_fine() {
        let mut cluster = Cluster::on(Kind::Rocm, 6, 1);
        cluster.set(|flow| flow.is_loopback_of((1, 0)) && flow.memory == Kind::Rocm, at(100.0));
        cluster.set(|flow| flow.is_loopback_of((2, 0)), at(100.0));
        assert_eq!(cluster.found_by(on_device_memory), ["fail 1.0 gpu-path slow"]);
    }

    #[test]
    fn one_dead_loopback_is_a_slot_and_all_are_a_setting() {
        let mut cluster = Cluster::sound(4, 1);
        cluster.set(|flow| flow.is_loopback_of((1, 0)), Reading::failed(Code::Timeout, ""));
        assert_eq!(cluster.found_by(on_host_memory), ["fail 1.0 slot dead"]);
        assert_eq!(cluster.found_by(works_nowhere), NOTHING);
        cluster.set(|flow| flow.from == flow.to, Reading::failed(Code::Timeout, ""));
        assert_eq!(cluster.found_by(on_host_memory), NOTHING);
        assert_eq!(cluster.found_by(works_nowhere), ["warn rail 0 undetermined setting"]);
    }
}
