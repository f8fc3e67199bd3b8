//! When the error counters of a soak's receiving port rose. The sender cannot see them.

use std::collections::HashMap;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::Duration;

use anyhow::Result;

use crate::cluster::evidence::{Class, Kind};
use crate::cluster::protocol::News;
use crate::machine::counters::Snapshot;
use crate::machine::pairing::PairMap;
use crate::machine::probe::{Open, Probe};
use crate::plan::NicChoice;
use crate::spawn::no_thread;
use crate::time::monotonic;

/// Half the time that a sender waits before it tells of a dip.
const PERIOD: Duration = Duration::from_millis(500);
/// A counter that rises all the time has said enough after so many, and must not silence the others.
const MOST_REPORTS: usize = 300;

/// Runs `work`, and meanwhile tells of each rise. Congestion is left out, which a sound port counts all the time.
pub fn beside<T>(port: &NicChoice, tell: impl Fn(News) + Send, work: impl FnOnce() -> Result<T>) -> Result<T> {
    let machine = Probe::new(Some(Kind::Host), Open::None, &PairMap::default())?.machine;
    let Some(nic) = machine.nic(&port.name) else { return work() };
    let read = || (monotonic(), Snapshot::read(&machine.sysfs, nic, port.port.unwrap_or(1)));
    let (working, ended) = mpsc::channel::<()>();
    let mut last = read();
    let watch = move || {
        let periods = std::iter::from_fn(|| (ended.recv_timeout(PERIOD) == Err(RecvTimeoutError::Timeout)).then(read));
        let mut reports: HashMap<String, usize> = HashMap::new();
        let news = periods.filter_map(|now| {
            let before = std::mem::replace(&mut last, now);
            let mut rises = last.1.since(&before.1)?.rose;
            rises.retain(|rise| rise.class != Class::Congestion && !rise.is_routine());
            rises.retain(|rise| {
                *reports.entry(rise.name.clone()).and_modify(|count| *count += 1).or_default() < MOST_REPORTS
            });
            (!rises.is_empty()).then_some(News::Counted { during: before.0..last.0, rises })
        });
        news.for_each(tell);
    };
    std::thread::scope(|scope| {
        let _working = working;
        std::thread::Builder::new().spawn_scoped(scope, watch).map_err(no_thread)?;
        work()
    })
}
