//! Small clusters whose evidence is written by hand, for the tests of single rules.

use std::sync::Arc;
use std::time::Duration;

use super::fault::{Fault, Faults, Place};
use super::graded::Graded;
use super::rules::Rule;
use crate::checks::{Check, CheckId, Health};
use crate::cluster::evidence::*;
use crate::cluster::fleet::Fleet;
use crate::cluster::limits::ClusterLimits;
use crate::cluster::settings::Settings;
use crate::cluster::verdict::Finding;
use crate::time::Timestamp;

pub const NOTHING: [&str; 0] = [];

/// A host and a rail.
pub type Nic = (usize, usize);

pub struct Cluster {
    pub evidence: Evidence,
    pub limits: ClusterLimits,
}

pub struct TestFlow {
    pub from: Nic,
    pub to: Nic,
    pub stage: Stage,
    pub memory: Kind,
}

impl TestFlow {
    pub fn is_loopback_of(&self, nic: Nic) -> bool {
        self.from == nic && self.to == nic
    }

    /// To another NIC.
    pub fn is_sent_by(&self, nic: Nic) -> bool {
        self.from == nic && self.to != nic
    }
}

/// A reading of this bandwidth that is sound otherwise.
pub fn at(gbps: f64) -> Reading {
    Reading {
        gbps: Some(gbps),
        worst_interval_gbps: Some(gbps),
        latency_us: Some(5.0),
        verified: Some(true),
        ..Reading::default()
    }
}

/// A reading at full rate in which a counter of the receiver rose.
pub fn counting(name: &str, class: Class, by: u64) -> Reading {
    Reading { counters: vec![Counter { at: Side::To, name: name.into(), class, by, of: None }], ..at(392.0) }
}

/// In milliseconds.
pub fn times(barrier: u64, started: u64, ended: u64) -> Times {
    let [barrier, started, ended] =
        [barrier, started, ended].map(|time| Timestamp::from_unix(Duration::from_millis(time)));
    Times { barrier, started, ended }
}

pub fn check(id: CheckId, subject: &str, status: Health, nics: &[&str]) -> Check {
    let nics = nics.iter().map(|nic| nic.to_string()).collect();
    Check {
        id,
        subject: subject.parse().unwrap(),
        status,
        evidence: "seen".into(),
        action: "mend it".into(),
        nics,
        accelerator_only: false,
        saw_damage: false,
    }
}

fn nic_of(id: &NicId) -> Nic {
    (id.host["host".len()..].parse().unwrap(), id.nic["nic".len()..].parse().unwrap())
}

impl Cluster {
    pub fn sound(hosts: usize, rails: usize) -> Self {
        Self::on(Kind::Host, hosts, rails)
    }

    /// Ports of 400 Gb/s, each measured in loopback and with every other of its rail.
    pub fn on(memory: Kind, hosts: usize, rails: usize) -> Self {
        let names: Vec<String> = (0..hosts).map(|host| format!("host{host}")).collect();
        let evidence = Evidence::new(Settings { memory, ..Settings::default() }, &names);
        let mut cluster = Self { evidence, limits: ClusterLimits::default() };
        let link = Port { state: Some(PortState::Active), rate_gbps: Some(400.0), ..Port::default() };
        let port = |rail| SurveyedPort {
            nic: format!("nic{rail}"),
            usable: true,
            link: link.clone(),
            ..SurveyedPort::default()
        };
        for host in 0..hosts {
            cluster.evidence.hosts[host].survey =
                Some(Survey { ports: (0..rails).map(port).collect(), ..Survey::default() });
            for rail in 0..rails {
                for memory in cluster.evidence.settings.memories() {
                    cluster.add(Stage::Loopback, (host, rail), (host, rail), at(392.0)).memory = memory;
                }
                for other in (0..hosts).filter(|other| *other != host) {
                    cluster.add(Stage::Pairs, (host, rail), (other, rail), at(392.0));
                }
            }
        }
        cluster
    }

    pub fn survey(&mut self, host: usize) -> &mut Survey {
        self.evidence.hosts[host].survey.as_mut().unwrap()
    }

    pub fn add(&mut self, stage: Stage, from: Nic, to: Nic, reading: Reading) -> &mut Measurement {
        let [from, to] =
            [from, to].map(|(host, rail)| Arc::new(NicId { host: format!("host{host}"), nic: format!("nic{rail}") }));
        let memory = self.evidence.settings.memory;
        self.evidence.measurements.push(Measurement {
            stage,
            memory,
            from,
            to,
            gpu: None,
            peer_gpu: None,
            flow_label: None,
            path: None,
            round: None,
            at_once: None,
            times: None,
            reading,
        });
        self.evidence.measurements.last_mut().unwrap()
    }

    pub fn retest(&mut self, from: Nic, to: Nic, reading: Reading) {
        self.add(Stage::Retest, from, to, reading);
    }

    /// Gives this reading to every flow that `is_hit`.
    pub fn set(&mut self, is_hit: impl Fn(&TestFlow) -> bool, reading: Reading) {
        for found in &mut self.evidence.measurements {
            if is_hit(&TestFlow {
                from: nic_of(&found.from),
                to: nic_of(&found.to),
                stage: found.stage,
                memory: found.memory,
            }) {
                found.reading = reading.clone();
            }
        }
    }

    /// Looks at the evidence as it is graded while no fault is known.
    pub fn graded<T>(&self, look: impl for<'a> FnOnce(&Graded<'a>, &Faults<'a>) -> T) -> T {
        let fleet = Fleet::of(&self.evidence);
        let faults = Faults::none(&fleet);
        let mut graded = Graded::new(&fleet, &self.evidence, &self.limits);
        graded.grade_loopbacks(&faults);
        graded.grade_wire(&faults);
        graded.choose_references(&faults);
        graded.place_flows(&faults);
        look(&graded, &faults)
    }

    /// What one rule finds, each as "GRADE PLACE PART CAUSE". A NIC's place is HOST.RAIL.
    pub fn found_by(&self, rule: Rule) -> Vec<String> {
        self.graded(|graded, faults| {
            let line = |fault: &Fault| {
                let place = match fault.place {
                    Place::Nic(nic) => format!("{}.{}", graded.host_of(nic), graded.rail_of(nic)),
                    Place::Host(host) | Place::InHost(host) => format!("host {host}"),
                    Place::Fabric { rail, .. } => rail.map_or("fabric".into(), |rail| format!("rail {rail}")),
                };
                format!("{} {place} {} {}", fault.grade, fault.part, fault.cause())
            };
            rule(graded, faults).iter().map(line).collect()
        })
    }

    /// The same for the whole judge.
    pub fn findings(&self) -> Vec<String> {
        let line = |finding: &Finding| {
            let place = match (&finding.host, &finding.nic) {
                (Some(host), Some(nic)) => format!("{}.{}", &host["host".len()..], &nic["nic".len()..]),
                (Some(host), None) => format!("host {}", &host["host".len()..]),
                (None, Some(rail)) => format!("rail {}", &rail["nic".len()..]),
                (None, None) => "fabric".into(),
            };
            format!("{} {place} {} {}", finding.status, finding.part, finding.cause.unwrap())
        };
        super::judge(self.evidence.clone(), self.limits).findings.iter().map(line).collect()
    }
}
