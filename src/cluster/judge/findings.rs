//! Faults as a repair list, and a status for every NIC.

use std::cmp::Reverse;
use std::ops::Range;

use super::fault::{Detail, Drift, Fault, Faults, LinkDetail, Place};
use super::graded::Graded;
use super::measurement::{Flaw, GradedMeasurement, Symptom};
use super::wording;
use crate::cluster::cabling::Cabling;
use crate::cluster::evidence::{Kind, Reading, Side};
use crate::cluster::fleet::missing_name;
use crate::cluster::verdict::{Finding, Grade, Identity, NicVerdict, Part, RailSummary, Verdict};
use crate::fabric::graph::End;
use crate::statistics::median;
use crate::time::Timestamp;

pub fn list(graded: &Graded, faults: &Faults) -> (Vec<Finding>, Vec<NicVerdict>) {
    let mut all: Vec<&Fault> = faults.all().collect();
    all.sort_by_key(|fault| (Reverse(fault.grade), host_of(graded, &fault.place)));
    let mut nics: Vec<NicVerdict> = graded.nics().map(|nic| figures(graded, faults, nic)).collect();
    for (index, fault) in all.iter().enumerate().rev() {
        for nic in fault.place.nics(graded.fleet) {
            nics[nic].status = fault.grade;
            nics[nic].finding = Some(index);
        }
    }
    let cabling = Cabling::of(graded.fleet, graded.evidence);
    let mut nics: Vec<Option<NicVerdict>> = nics.into_iter().map(Some).collect();
    let as_listed = graded.fleet.by_host.iter().flat_map(Range::clone).filter_map(|nic| nics[nic].take()).collect();
    (all.into_iter().map(|fault| finding(graded, &cabling, fault)).collect(), as_listed)
}

fn host_of(graded: &Graded, place: &Place) -> Option<usize> {
    match place {
        Place::Nic(nic) => Some(graded.host_of(*nic)),
        Place::Host(host) | Place::InHost(host) => Some(*host),
        Place::Fabric { .. } => None,
    }
}

pub fn finding(graded: &Graded, cabling: &Cabling, fault: &Fault) -> Finding {
    let gone = if let Detail::Drift(Drift::NicGone { then, .. }) = fault.detail { Some(&then.verdict) } else { None };
    let gpu = gpu_of(graded, fault);
    let (nic, pci) = match fault.place {
        Place::Nic(nic) => (Some(graded.fleet.nics[nic].id.nic.clone()), graded.fleet.nics[nic].pci.clone()),
        Place::Host(_) => (None, None),
        Place::InHost(host) => {
            (gone.map(|then| name_of_gone(graded, host, then)), gone.and_then(|then| then.pci.clone()))
        }
        Place::Fabric { rail, .. } => (rail.map(|rail| graded.fleet.rails[rail].name.clone()), None),
    };
    Finding {
        status: fault.grade,
        host: host_of(graded, &fault.place).map(|host| graded.evidence.hosts[host].name.clone()),
        nic,
        pci,
        identity: gone.map_or_else(|| identity(graded, fault, gpu.as_ref()), |then| then.identity.clone()),
        time: time_of(graded, fault),
        gpu,
        part: fault.part,
        cause: Some(fault.cause()),
        links: links_of(graded, fault),
        labels: match (&fault.detail, &fault.place) {
            (Detail::Link(LinkDetail::NotAsPlanned(row) | LinkDetail::PlannedNicMissing(row)), _) => row.labels.clone(),
            (_, Place::Nic(nic)) => cabling.labels(graded.host_of(*nic), Some(*nic)),
            (_, Place::Host(host) | Place::InHost(host)) => cabling.labels(*host, None),
            (_, Place::Fabric { .. }) => Default::default(),
        },
        evidence: wording::evidence(graded, fault),
        action: wording::action(graded, fault),
    }
}

fn links_of(graded: &Graded, fault: &Fault) -> Vec<[End; 2]> {
    match &fault.detail {
        Detail::Carried { open, .. } => open.finding.links.clone(),
        _ => fault.links.iter().cloned().chain(fault.nics_cable(graded)).collect(),
    }
}

fn gpu_of(graded: &Graded, fault: &Fault) -> Option<String> {
    match (&fault.detail, &fault.place) {
        (Detail::Carried { open, .. }, _) => open.finding.gpu.clone(),
        (
            Detail::GpuOffTheBus(gpu)
            | Detail::Drift(Drift::GpuGone { then: Some(gpu), .. } | Drift::GpuReplaced { now: gpu, .. }),
            _,
        ) => Some(gpu.pci.clone()),
        (Detail::HiddenGpus(hidden), _) => hidden.first().cloned(),
        (_, Place::Nic(nic)) if fault.part == Part::GpuPath => {
            Some(graded.fleet.nics[*nic].gpus().get(fault.gpu)?.pci.clone())
        }
        _ => None,
    }
}

/// The kernel may have given its name to the next NIC.
fn name_of_gone(graded: &Graded, host: usize, then: &NicVerdict) -> String {
    let is_taken = graded.fleet.nics[graded.fleet.by_host[host].clone()].iter().any(|nic| nic.id.nic == then.nic);
    if is_taken { missing_name(&then.nic) } else { then.nic.clone() }
}

fn identity(graded: &Graded, fault: &Fault, gpu: Option<&String>) -> Identity {
    let survey = host_of(graded, &fault.place).and_then(|host| graded.evidence.hosts[host].survey.as_ref());
    let identity = match (&fault.detail, &fault.place, gpu) {
        (Detail::Drift(Drift::GpuGone { then, .. }), ..) => then.map(Identity::of_gpu),
        (.., Some(pci)) => survey.and_then(|it| it.gpus.iter().find(|gpu| gpu.pci == *pci)).map(Identity::of_gpu),
        (_, Place::Nic(nic), _) => graded.fleet.nics[*nic].port.as_ref().map(Identity::of_port),
        _ => None,
    };
    identity.unwrap_or_default()
}

/// That of its dip or of its measurement; else of its host's survey, or of the last measurement that it may rest on.
fn time_of(graded: &Graded, fault: &Fault) -> Option<Timestamp> {
    let evidence = graded.evidence;
    let of_host = || evidence.hosts[host_of(graded, &fault.place)?].time;
    let last_of_its_nics = || {
        let measured = fault.place.nics(graded.fleet).into_iter().flat_map(|nic| graded.of_nic(nic));
        measured.filter_map(|it| Some(it.measurement.times?.started)).max()
    };
    let last = || evidence.all_measurements().last().and_then(|it| Some(it.times?.started));
    let is_of_the_survey = fault.first().detail.is_of_the_survey() || fault.is_a_change();
    match (&fault.detail, fault.measurement()) {
        (Detail::Carried { open, .. }, _) => open.finding.time,
        (_, Some(seen)) => {
            evidence.worst_dip_of(seen).map(|it| it.dip.started).or(seen.times.map(|times| times.started))
        }
        _ => (!is_of_the_survey)
            .then(last_of_its_nics)
            .flatten()
            .or_else(of_host)
            .or_else(last)
            .or_else(|| evidence.hosts.iter().filter_map(|host| host.time).max()),
    }
}

fn figures(graded: &Graded, faults: &Faults, index: usize) -> NicVerdict {
    let nic = &graded.fleet.nics[index];
    let end = graded.wiring.cable(index).map(|[_, end]| end);
    let is_telling = |measured: &GradedMeasurement| {
        let has_collided = faults.is_clear(index)
            && measured.flaw() == Some(Flaw::fail(Symptom::Slow))
            && graded.may_have_collided(measured);
        measured.is_clean() || !measured.is_void() && graded.is_reference[measured.partner(index)] && !has_collided
    };
    let has_blameless_partner = |measured: &GradedMeasurement| {
        faults.of(measured.partner(index)).iter().all(|fault| fault.part == Part::Undetermined)
    };
    let figure = |side, of: fn(&Reading) -> Option<f64>| {
        let over = |counts: &dyn Fn(&GradedMeasurement) -> bool| {
            median(
                graded
                    .direction(index, side)
                    .filter(|measured| counts(measured))
                    .filter_map(|measured| of(measured.reading())),
            )
        };
        over(&is_telling).or_else(|| over(&has_blameless_partner))
    };
    NicVerdict {
        host: nic.id.host.clone(),
        nic: nic.id.nic.clone(),
        status: Grade::Pass,
        rail: graded.fleet.rails[nic.rail].name.clone(),
        pci: nic.pci.clone(),
        switch: end.as_ref().and_then(|end| end.switch.clone().or(end.switch_id.clone())),
        switch_port: end.and_then(|end| end.port),
        identity: nic.port.as_ref().map(Identity::of_port).unwrap_or_default(),
        finding: None,
        send_gbps: figure(Side::From, |reading| reading.gbps),
        receive_gbps: figure(Side::To, |reading| reading.gbps),
        latency_us: figure(Side::From, |reading| reading.latency_us),
        host_loopback_gbps: graded.loopback_gbps(index, Kind::Host, 0),
        gpu_loopback_gbps: graded
            .gpus(index)
            .filter_map(|gpu| graded.loopback_gbps(index, graded.memory(), gpu))
            .reduce(f64::min),
        gpus: graded.measured_gpus(index).cloned().collect(),
        carried: graded.of_nic(index).any(|measured| measured.is_earlier),
        measured: graded.of_nic(index).filter_map(|measured| Some(measured.measurement.times?.started)).min(),
    }
}

pub fn verdict(graded: &Graded, findings: &[Finding]) -> Verdict {
    match findings.iter().map(|finding| finding.status).max() {
        Some(Grade::Fail) => Verdict::Fail,
        Some(Grade::Untested) => Verdict::Incomplete,
        _ if graded.evidence.error.is_some() || graded.fleet.nics.is_empty() => Verdict::Incomplete,
        _ => Verdict::Pass,
    }
}

pub fn rails(graded: &Graded) -> Vec<RailSummary> {
    let summary = |rail: usize| RailSummary {
        name: graded.fleet.rails[rail].name.clone(),
        port_gbps: graded.fleet.rails[rail].rate_gbps,
        expected_gbps: graded.wire[rail].expected_gbps,
        // The baseline has none where every NIC is at fault.
        median_gbps: graded.wire[rail].median_gbps.or_else(|| {
            let sent = graded.fleet.rails[rail].nics.iter().flat_map(|nic| graded.direction(*nic, Side::From));
            median(sent.filter_map(|measured| measured.reading().gbps))
        }),
        median_latency_us: graded.wire[rail].median_us,
    };
    graded.rails().map(summary).collect()
}
