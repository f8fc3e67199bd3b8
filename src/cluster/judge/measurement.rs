//! A measurement, and what is wrong with it.

use super::company::Company;
use super::thresholds::{CLEARLY_BETTER, CLEARLY_LATER, STALL_SHARE};
use crate::cluster::evidence::{Class, Code, Counter, Measurement, Reading, Side, Stage};
use crate::cluster::schedule::Flow;
use crate::cluster::verdict::Grade;
use crate::fabric::graph::Path;
use crate::machine::counters::is_routine;
use crate::statistics::distinct;

pub struct GradedMeasurement<'a> {
    pub measurement: &'a Measurement,
    /// NICs of the fleet.
    pub from: usize,
    pub to: usize,
    /// Which of its NIC's GPUs a loopback went through.
    pub gpu: usize,
    /// A retest has carried it over from an earlier run.
    pub is_earlier: bool,
    /// Few have any, and the rules would wait for memory to learn that of each.
    pub has_counters: bool,
    pub outcome: Outcome,
    pub(super) company: Company,
    pub(super) path: Option<&'a Path>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Outcome {
    /// It says nothing of the hardware: a host fell away, or a process could not start.
    Void,
    Clean,
    Flawed(Flaw),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flaw {
    pub grade: Grade,
    pub symptom: Symptom,
}

/// A later one hides an earlier one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Symptom {
    Lossy,
    Late,
    /// The worst interval of a soak that is not steadily slow.
    Dip,
    Slow,
    Dead,
    Corrupt,
}

impl Flaw {
    pub fn fail(symptom: Symptom) -> Self {
        Self { grade: Grade::Fail, symptom }
    }

    pub fn warn(symptom: Symptom) -> Self {
        Self { grade: Grade::Warn, symptom }
    }
}

impl<'a> GradedMeasurement<'a> {
    pub fn new(measurement: &'a Measurement, Flow { from, to, gpu, .. }: Flow, is_earlier: bool) -> Self {
        let has_counters = !measurement.reading.counters.is_empty();
        Self {
            measurement,
            from,
            to,
            gpu,
            is_earlier,
            has_counters,
            outcome: Outcome::Void,
            company: Company::default(),
            path: None,
        }
    }

    pub fn reading(&self) -> &'a Reading {
        &self.measurement.reading
    }

    /// The links between switches that it took, where that is known.
    pub fn path(&self) -> Option<&'a Path> {
        self.path
    }

    /// The flow that would repeat it.
    pub fn flow(&self) -> Flow {
        Flow {
            from: self.from,
            to: self.to,
            memory: self.measurement.memory,
            gpu: self.gpu,
            label: self.measurement.flow_label,
        }
    }

    /// No other flow ran anywhere meanwhile, as far as is recorded.
    pub fn had_the_fabric(&self) -> bool {
        self.measurement.at_once.is_none_or(|flows| flows == 1)
    }

    pub fn is_loopback(&self) -> bool {
        self.from == self.to
    }

    pub fn is_retest(&self) -> bool {
        matches!(self.measurement.stage, Stage::Retest | Stage::Alone)
    }

    /// It was retested with its hosts otherwise idle.
    pub fn is_alone(&self) -> bool {
        self.is_retest() && !self.company.overlapped
    }

    /// It ran together with the other flows of its hosts.
    pub fn is_under_load(&self) -> bool {
        !self.is_retest() && !self.company.staggered
    }

    pub fn is_clean(&self) -> bool {
        self.outcome == Outcome::Clean
    }

    pub fn is_void(&self) -> bool {
        self.outcome == Outcome::Void
    }

    /// Its process crashed, hung or could not start, whatever figure it gave before.
    pub fn broke_off(&self) -> bool {
        outcome_of_error(self.reading()) == Some(Outcome::Void)
    }

    /// It all but stopped for an interval.
    pub fn stalls(&self) -> bool {
        let Reading { gbps, worst_interval_gbps, .. } = *self.reading();
        worst_interval_gbps.zip(gbps).is_some_and(|(worst, gbps)| worst < gbps * STALL_SHARE)
    }

    pub fn is_of_soak(&self) -> bool {
        self.measurement.stage.is_soak()
    }

    /// Its error is one of the port's state or addresses.
    pub fn has_port_error(&self) -> bool {
        matches!(self.reading().code(), Some(Code::NoPath | Code::PortDown))
    }

    pub fn error(&self) -> Option<&'a str> {
        self.reading().error.as_ref().map(|error| error.message.as_str())
    }

    pub fn flaw(&self) -> Option<Flaw> {
        match self.outcome {
            Outcome::Flawed(flaw) => Some(flaw),
            _ => None,
        }
    }

    pub fn shows(&self, symptom: Symptom) -> bool {
        self.flaw().is_some_and(|flaw| flaw.symptom == symptom)
    }

    /// Whether it is free of the symptom of `flawed` by more than noise.
    pub fn is_clearly_better(&self, flawed: &Self, symptom: Symptom) -> bool {
        self.is_clean() && self.outdoes(flawed, symptom)
    }

    /// The same, though it may have a flaw of its own.
    pub fn outdoes(&self, flawed: &Self, symptom: Symptom) -> bool {
        let (good, bad) = (self.reading(), flawed.reading());
        let exceeds =
            |high: Option<f64>, low: Option<f64>, by: f64| high.zip(low).is_some_and(|(high, low)| high > low * by);
        match symptom {
            Symptom::Slow => exceeds(good.gbps, bad.gbps, CLEARLY_BETTER),
            Symptom::Late => exceeds(bad.latency_us, good.latency_us, CLEARLY_LATER),
            Symptom::Lossy | Symptom::Dip | Symptom::Dead | Symptom::Corrupt => !self.is_void() && !self.shows(symptom),
        }
    }

    pub fn end(&self, side: Side) -> usize {
        if side == Side::From { self.from } else { self.to }
    }

    pub fn ends(&self) -> impl Iterator<Item = usize> + use<> {
        [self.from, self.to].into_iter().take(if self.is_loopback() { 1 } else { 2 })
    }

    pub fn partner(&self, nic: usize) -> usize {
        if self.from == nic { self.to } else { self.from }
    }

    /// The counters of `class` that rose on `nic`'s own port.
    pub fn rises(&self, nic: usize, class: Class) -> impl Iterator<Item = &'a Counter> + use<'a, '_> {
        self.reading().counters.iter().filter(move |counter| counter.class == class && self.end(counter.at) == nic)
    }
}

pub fn partners<'g, 'a: 'g>(
    nic: usize,
    measurements: impl IntoIterator<Item = &'g GradedMeasurement<'a>>,
) -> Vec<usize> {
    distinct(measurements.into_iter().map(|graded| graded.partner(nic)))
}

/// What an error says of the hardware, if there was one.
pub fn outcome_of_error(reading: &Reading) -> Option<Outcome> {
    if reading.verified == Some(false) || reading.code() == Some(Code::Mismatch) {
        return Some(Outcome::Flawed(Flaw::fail(Symptom::Corrupt)));
    }
    match reading.code() {
        Some(Code::Completion | Code::Timeout | Code::NoPath | Code::PortDown) => {
            Some(Outcome::Flawed(Flaw::fail(Symptom::Dead)))
        }
        None if reading.gbps.is_some() || reading.latency_us.is_some() => None,
        _ => Some(Outcome::Void),
    }
}

/// The counters that tell of lost packets, wherever on the path they were lost.
pub fn losses(reading: &Reading) -> impl Iterator<Item = &Counter> {
    let is_loss = |counter: &&Counter| !counter.of.is_some_and(|sent| is_routine(counter.by, sent));
    reading.counters.iter().filter(|counter| matches!(counter.class, Class::Error | Class::Retransmit)).filter(is_loss)
}

/// The share of its packets that SRD sent again, at the end that sent more. 0 on any other transport.
pub fn resent_share(reading: &Reading) -> f64 {
    let shares = reading.counters.iter().filter_map(|counter| Some((counter.of?, counter.by)));
    shares.max().map_or(0.0, |(sent, resent)| resent as f64 / sent.max(1) as f64)
}

/// The flawed measurement in the middle, from the mildest to the gravest.
pub fn typical<'g, 'a>(
    measurements: impl IntoIterator<Item = &'g GradedMeasurement<'a>>,
) -> Option<(&'g GradedMeasurement<'a>, Flaw)> {
    let mut flawed: Vec<_> = measurements.into_iter().filter_map(|graded| Some((graded, graded.flaw()?))).collect();
    let speed = |graded: &GradedMeasurement| graded.reading().gbps.unwrap_or(0.0);
    flawed.sort_by(|a, b| a.1.cmp(&b.1).then(speed(b.0).total_cmp(&speed(a.0))));
    flawed.get(flawed.len() / 2).copied()
}
