//! What the flows of a soak's round tell while they run: it goes to the journal and the log as it comes.

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;
use std::time::Duration;

use super::progress::Progress;
use crate::cluster::evidence::{FlowDip, SoakPoint};
use crate::cluster::fleet::Fleet;
use crate::cluster::journal::Journal;
use crate::cluster::protocol::News;
use crate::cluster::schedule::Round;
use crate::machine::counters::Rise;
use crate::measure::dips::Dip;
use crate::plan::units::show_number;
use crate::text::count;
use crate::time::Timestamp;

/// They take some 30 MiB.
const MOST_DIPS: usize = 100_000;
const MOST_DIPS_LOGGED: usize = 1000;
/// Drivers refresh some counters only once a second.
const COUNTER_LAG: Duration = Duration::from_secs(1);
/// A point waits no longer for a flow that has ended, once another flow is this many points ahead.
const MOST_POINTS_BEHIND: u64 = 3;

type TimedRises = (Range<Timestamp>, Vec<Rise>);

pub struct SoakLog<'a> {
    fleet: &'a Fleet,
    round: &'a Round,
    /// By their numbers, those that some flows have yet to add to.
    points: BTreeMap<u64, SoakPoint>,
    last_recorded: u64,
    /// By flow, when its receiver's counters rose.
    counted: HashMap<usize, Vec<TimedRises>>,
}

impl<'a> SoakLog<'a> {
    pub fn new(fleet: &'a Fleet, round: &'a Round) -> Self {
        Self { fleet, round, points: BTreeMap::new(), last_recorded: 0, counted: HashMap::new() }
    }

    /// `flow` is a place in the round, and `time` reads the clock of the host that tells it.
    pub fn hear(
        &mut self,
        flow: usize,
        news: News,
        time: impl Fn(Duration) -> Timestamp,
        journal: &mut Journal,
        progress: &Progress,
    ) {
        match news {
            News::Rate { number, .. } if number <= self.last_recorded => {}
            News::Rate { number, at, gbps } => {
                let first = SoakPoint { time: time(at), flows: 0, gbps: 0.0, slowest_gbps: gbps };
                let point = self.points.entry(number).or_insert(first);
                *point = SoakPoint {
                    flows: point.flows + 1,
                    gbps: point.gbps + gbps,
                    slowest_gbps: point.slowest_gbps.min(gbps),
                    ..*point
                };
                let is_whole = point.flows == self.round.flows.len();
                self.record_points(
                    if is_whole { number } else { number.saturating_sub(MOST_POINTS_BEHIND) },
                    journal,
                    progress,
                );
            }
            News::Dip { at, dip } => self.record_dip(flow, Dip { started: time(at), ..dip }, journal, progress),
            News::Counted { during, rises } => {
                self.counted.entry(flow).or_default().push((time(during.start)..time(during.end), rises));
            }
        }
    }

    pub fn finish(mut self, journal: &mut Journal, progress: &Progress) {
        self.record_points(u64::MAX, journal, progress);
    }

    fn record_points(&mut self, until: u64, journal: &mut Journal, progress: &Progress) {
        while let Some(entry) = self.points.first_entry().filter(|entry| *entry.key() <= until) {
            let point;
            (self.last_recorded, point) = entry.remove_entry();
            if journal.evidence().settings.interval_seconds.is_some() {
                let [sum, slowest] = [point.gbps, point.slowest_gbps].map(show_number);
                progress.log(format_args!("{}: {sum} Gb/s in all, the slowest {slowest}", count(point.flows, "flow")));
            }
            journal.record_point(point);
        }
    }

    fn record_dip(&self, flow: usize, dip: Dip, journal: &mut Journal, progress: &Progress) {
        let counted = self.counted.get(&flow).into_iter().flatten();
        let with_it =
            counted.filter(|(during, _)| during.end >= dip.started && during.start <= dip.end().after(COUNTER_LAG));
        let mut peer_counters: Vec<Rise> = Vec::new();
        for rise in with_it.flat_map(|(_, rises)| rises) {
            match peer_counters.iter_mut().find(|known| known.name == rise.name) {
                Some(known) => (known.by, known.of) = (known.by + rise.by, known.of.zip(rise.of).map(|(a, b)| a + b)),
                None => peer_counters.push(rise.clone()),
            }
        }
        let [from, to] =
            [self.round.flows[flow].from, self.round.flows[flow].to].map(|nic| self.fleet.nics[nic].id.clone());
        let dip = FlowDip { from, to, round: self.round.number, dip, peer_counters };
        match journal.evidence().dips.len() + 1 {
            ..MOST_DIPS_LOGGED => progress.log(format_args!("dip from {} to {}: {dip}", dip.from, dip.to)),
            MOST_DIPS_LOGGED => progress.log("further dips go only to the journal and the result"),
            MOST_DIPS => progress.warn(format_args!("no more than {MOST_DIPS} dips are kept")),
            number if number > MOST_DIPS => return,
            _ => {}
        }
        journal.record_dip(dip);
    }
}
