//! A receiver that gets less from several senders than from one. Flows that only share a link never add up to less.

use std::collections::BTreeMap;

use crate::cluster::evidence::{Class, Measurement, Side, Stage};
use crate::cluster::judge::fault::{Basis, Detail, Fault, Faults, Sighting};
use crate::cluster::judge::graded::Graded;
use crate::cluster::judge::measurement::{Outcome, Symptom, losses, outcome_of_error};
use crate::cluster::judge::thresholds::is_most;
use crate::cluster::verdict::{Grade, Part};
use crate::plan::Op;
use crate::statistics::median;

/// What a receiver got in one round.
#[derive(Clone, Debug)]
pub struct Collapse<'a> {
    pub senders: usize,
    pub gbps: f64,
    /// With one sender.
    pub single_gbps: f64,
    /// Nothing lies between it and its senders but their switch.
    pub is_on_one_switch: bool,
    /// The counters that rose, at the end that counted most.
    pub losses: BTreeMap<&'a str, u64>,
    pub pauses: BTreeMap<&'a str, u64>,
    pub marks: BTreeMap<&'a str, u64>,
}

/// A receiver's last round with several senders.
struct Trial<'a> {
    receiver: usize,
    slowest_sender: usize,
    stage: Stage,
    figures: Collapse<'a>,
    /// It has since been measured with the slowest of those senders, in the same quiet.
    has_reference: bool,
}

/// The end of a measurement that its payload goes to.
pub fn receiving_side(op: Op) -> Side {
    if op == Op::Read { Side::From } else { Side::To }
}

/// `None` if the round says nothing. A flow that gave up on its retries brought nothing.
fn sum(graded: &Graded, flows: &[&Measurement]) -> Option<f64> {
    let gbps = |flow: &&Measurement| match outcome_of_error(&flow.reading) {
        _ if flow.reading.cut_short
            || flow.flow(graded.fleet).is_none_or(|it| graded.is_lost(it.from) || graded.is_lost(it.to)) =>
        {
            None
        }
        None => flow.reading.gbps,
        Some(Outcome::Flawed(flaw)) if flaw.symptom == Symptom::Dead => Some(0.0),
        Some(_) => None,
    };
    flows.iter().map(gbps).sum()
}

fn trials<'a>(graded: &Graded<'a>) -> Vec<Trial<'a>> {
    let side = receiving_side(graded.evidence.settings.op());
    let mut rounds: BTreeMap<usize, BTreeMap<Option<u32>, Vec<&Measurement>>> = BTreeMap::new();
    for flow in &graded.evidence.incast_measurements {
        if let Some(receiver) = graded.fleet.find(flow.end(side)) {
            rounds.entry(receiver).or_default().entry(flow.round).or_default().push(flow);
        }
    }
    let trial = |(receiver, rounds): (usize, BTreeMap<_, Vec<&'a Measurement>>)| {
        let last = |is_single: bool| {
            rounds
                .values()
                .rev()
                .filter(|flows| (flows.len() == 1) == is_single)
                .find_map(|flows| Some((flows, sum(graded, flows)?)))
        };
        let (flows, gbps) = last(false)?;
        let reference = last(true).map(|(_, gbps)| gbps);
        let in_pairs = graded.direction(receiver, side).filter(|it| it.is_clean()).filter_map(|it| it.reading().gbps);
        let (mut lost, mut pauses, mut marks) = (BTreeMap::new(), BTreeMap::new(), BTreeMap::new());
        let note = |counters: &mut BTreeMap<&'a str, u64>, name: &'a str, by: u64| {
            counters.entry(name).and_modify(|most| *most = by.max(*most)).or_insert(by);
        };
        for reading in flows.iter().map(|flow| &flow.reading) {
            losses(reading).for_each(|counter| note(&mut lost, &counter.name, counter.by));
            for counter in reading.counters.iter().filter(|counter| counter.class == Class::Congestion) {
                match counter.name.to_lowercase() {
                    name if name.contains("pause") || name.contains("xmit_wait") => {
                        note(&mut pauses, &counter.name, counter.by)
                    }
                    // mlx5 makes these notifications itself, after a loss.
                    name if name.contains("slow_restart") => note(&mut lost, &counter.name, counter.by),
                    _ => note(&mut marks, &counter.name, counter.by),
                }
            }
        }
        let figures = Collapse {
            senders: flows.len(),
            gbps,
            single_gbps: reference.or(median(in_pairs))?,
            is_on_one_switch: flows
                .iter()
                .filter_map(|flow| flow.flow(graded.fleet))
                .all(|it| graded.wiring.share_no_link(it.from, it.to)),
            losses: lost,
            pauses,
            marks,
        };
        let gbps = |flow: &Measurement| flow.reading.gbps.filter(|_| flow.reading.error.is_none()).unwrap_or(0.0);
        let slowest = flows.iter().min_by(|a, b| gbps(a).total_cmp(&gbps(b)))?;
        let slowest_sender = graded.fleet.find(slowest.end(side.other()))?;
        Some(Trial { receiver, slowest_sender, stage: flows[0].stage, figures, has_reference: reference.is_some() })
    };
    rounds.into_iter().filter_map(trial).collect()
}

fn is_short(graded: &Graded, trial: &Trial) -> bool {
    trial.figures.gbps < graded.limits.least_of(trial.figures.single_gbps)
}

/// The receivers that fell short in their last round, the worst first, each with its slowest sender.
pub fn suspects(graded: &Graded) -> Vec<(usize, usize)> {
    let mut short: Vec<Trial> = trials(graded).into_iter().filter(|trial| is_short(graded, trial)).collect();
    short.sort_by(|a, b| (a.figures.gbps / a.figures.single_gbps).total_cmp(&(b.figures.gbps / b.figures.single_gbps)));
    short.iter().map(|trial| (trial.receiver, trial.slowest_sender)).collect()
}

/// Those that have had a round with several senders.
pub fn receivers(graded: &Graded) -> Vec<usize> {
    trials(graded).iter().map(|trial| trial.receiver).collect()
}

/// Not all suspects are repeated. Under one switch nothing else explains them, once most of those that were are confirmed.
pub fn collapses<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let trials = trials(graded);
    let is_confirmed =
        |trial: &Trial| trial.stage == Stage::IncastAlone && trial.has_reference && is_short(graded, trial);
    let repeated = trials.iter().filter(|trial| trial.stage == Stage::IncastAlone && trial.figures.is_on_one_switch);
    let is_common = is_most(repeated.clone().filter(|trial| is_confirmed(trial)).count(), repeated.count());
    let is_alike = |trial: &Trial| {
        is_common && trial.stage == Stage::Incast && trial.figures.is_on_one_switch && is_short(graded, trial)
    };
    let fault = |trial: &Trial<'a>| {
        Fault::of_nic(trial.receiver, Grade::Fail, Part::Port, Detail::Incast(trial.figures.clone()))
            .basis(Basis::Outward)
    };
    trials.iter().filter(|trial| is_confirmed(trial) || is_alike(trial)).map(fault).collect()
}

/// A payload that is damaged fails in any stage.
pub fn damage<'a>(graded: &Graded<'a>, _: &Faults<'a>) -> Vec<Fault<'a>> {
    let fault = |measurement: &'a Measurement| {
        let receiver = graded.fleet.find(measurement.end(receiving_side(graded.evidence.settings.op())))?;
        let seen = Sighting { measurement, symptom: Symptom::Corrupt, baseline: graded.wire[graded.rail_of(receiver)] };
        Some(Fault::of_nic(receiver, Grade::Fail, Part::Undetermined, Detail::SeenOnce(seen)))
    };
    let is_damaged = |flow: &&Measurement| matches!(outcome_of_error(&flow.reading), Some(Outcome::Flawed(flaw)) if flaw.symptom == Symptom::Corrupt);
    graded.evidence.incast_measurements.iter().filter(is_damaged).filter_map(fault).collect()
}

#[cfg(test)]
mod tests {
    use crate::cluster::evidence::{Class, Code, Counter, Reading, Side, Stage};
    use crate::cluster::judge::judge;
    use crate::cluster::judge::testing::{Cluster, NOTHING, at};

    /// Host 0 receives in each round, and each sender has this reading.
    fn with_rounds(rounds: &[(Stage, usize, Reading)]) -> Cluster {
        let mut cluster = Cluster::sound(6, 1);
        for ((stage, senders, reading), round) in rounds.iter().zip(1..) {
            for sender in 1..=*senders {
                cluster.add(*stage, (sender, 0), (0, 0), reading.clone()).round = Some(round);
                let flow = cluster.evidence.measurements.pop().unwrap();
                cluster.evidence.add(flow);
            }
        }
        cluster
    }

    fn repeated(reading: Reading, single: f64) -> Cluster {
        with_rounds(&[
            (Stage::Incast, 3, at(30.0)),
            (Stage::IncastAlone, 3, reading),
            (Stage::IncastAlone, 1, at(single)),
        ])
    }

    #[test]
    fn the_receiver_is_blamed_under_90_percent_and_never_its_senders() {
        assert_eq!(repeated(at(115.0), 392.0).findings(), ["fail 0.0 port congestion"]);
        assert_eq!(
            repeated(Reading::failed(Code::Completion, "retries"), 392.0).findings(),
            ["fail 0.0 port congestion"]
        );
        assert_eq!(repeated(at(120.0), 392.0).findings(), NOTHING);
    }

    #[test]
    fn a_link_that_is_shared_or_thin_is_not_taken_for_it() {
        assert_eq!(with_rounds(&[(Stage::Incast, 3, at(30.0))]).findings(), NOTHING);
        assert_eq!(repeated(at(130.0), 392.0).findings(), NOTHING);
        assert_eq!(repeated(at(33.0), 100.0).findings(), NOTHING);
    }

    #[test]
    fn the_counters_say_whether_pfc_or_ecn_is_the_likelier_cause() {
        let evidence = |counters: &[(&str, Class)]| {
            let counter = |(name, class): &(&str, Class)| Counter {
                at: Side::From,
                name: name.to_string(),
                class: *class,
                by: 900,
                of: None,
            };
            let cluster = repeated(Reading { counters: counters.iter().map(counter).collect(), ..at(20.0) }, 392.0);
            judge(cluster.evidence, cluster.limits).findings.remove(0).evidence
        };
        let (loss, pause, mark) = (
            ("packet_seq_err", Class::Retransmit),
            ("pfc_pauses_received", Class::Congestion),
            ("rp_cnp_handled", Class::Congestion),
        );
        for (counters, cause) in [
            (&[loss, mark][..], "so PFC is the likelier cause"),
            (&[loss, pause], "so PFC is the likelier cause"),
            (&[pause], "so ECN is the likelier cause"),
            (&[pause, mark], "so ECN is the likelier cause"),
            (&[], "no counter tells"),
        ] {
            assert!(evidence(counters).contains(cause), "{}", evidence(counters));
        }
    }

    #[test]
    fn a_payload_that_is_damaged_only_in_an_incast_fails() {
        let damaged = Reading { verified: Some(false), ..at(130.0) };
        assert_eq!(with_rounds(&[(Stage::Incast, 3, damaged)]).findings(), ["fail 0.0 undetermined corrupt"]);
    }
}
