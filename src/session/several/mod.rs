//! Several NICs in one run. Each has a session of its own, and all start each row at one barrier.

mod merge;
mod plans;

use std::collections::VecDeque;
use std::sync::mpsc::{self, Receiver, Sender};
use std::thread;

use anyhow::Result;
pub use plans::{Nics, plans};

use super::client::{Live, Observer};
use crate::failure::{Failure, fail, failure};
use crate::measure::result::RunResult;
use crate::measure::series::Point;
use crate::plan::{Plan, Step};
use crate::spawn::no_thread;

enum Event {
    /// For this port of the server.
    Waiting(String),
    Opened(Box<RunResult>, Vec<Step>),
    AtBarrier,
    Live(Live),
    Measured(Box<RunResult>),
    Over(Box<RunResult>),
}

/// One NIC's session, as it reports to the thread that holds them together.
struct Member {
    number: usize,
    events: Sender<(usize, Event)>,
    /// Whether it may go on. It closes once any session has failed.
    answers: Receiver<bool>,
}

impl Member {
    fn tell(&self, event: Event) {
        // The receiver outlives every member.
        let _ = self.events.send((self.number, event));
    }

    fn ask(&self, event: Event) -> Result<bool> {
        self.tell(event);
        self.answers.recv().map_err(|_| failure!(Other, "the run through another NIC has ended"))
    }
}

impl Observer for Member {
    fn waiting(&mut self, port: &str) -> Result<()> {
        if !self.ask(Event::Waiting(port.into()))? {
            fail!(
                NoPath,
                "two NICs lead to the server's {port}, which serves one at a time; give each its own with --peer-nic"
            );
        }
        Ok(())
    }

    fn opened(&mut self, result: &RunResult, steps: &[Step]) {
        self.tell(Event::Opened(Box::new(result.clone()), steps.into()));
    }

    fn barrier(&mut self) -> Result<()> {
        self.ask(Event::AtBarrier).map(drop)
    }

    fn live(&mut self, live: Live) {
        self.tell(Event::Live(live));
    }

    fn measured(&mut self, result: &RunResult) {
        self.tell(Event::Measured(Box::new(result.clone())));
    }
}

/// Runs `session` for each plan. They open one after another, so that each port of the server is known to be taken
/// before the next is asked for.
pub fn run(
    plans: &[Plan],
    session: impl Fn(&Plan, &mut dyn Observer) -> RunResult + Sync,
    observer: &mut dyn Observer,
) -> RunResult {
    if let [only] = plans {
        return session(only, observer);
    }
    let (events, inbox) = mpsc::channel();
    thread::scope(|scope| {
        let start = |number: usize| {
            let (answer, answers) = mpsc::channel();
            let mut member = Member { number, events: events.clone(), answers };
            let session = &session;
            let spawned = thread::Builder::new().spawn_scoped(scope, move || {
                let run = crate::failure::catch_panic(|| Ok(session(&plans[number], &mut member)));
                member.tell(Event::Over(Box::new(run.unwrap_or_else(|error| failed(&plans[number], &error)))));
            });
            if let Err(error) = spawned {
                let _ = events.send((number, Event::Over(Box::new(failed(&plans[number], &no_thread(error))))));
            }
            answer
        };
        let mut group = Group {
            plans,
            parts: Vec::new(),
            answers: vec![start(0)],
            steps: Vec::new(),
            at_barrier: 0,
            points: vec![VecDeque::new(); plans.len()],
            shown: 0,
            error: None,
        };
        let mut running = 1;
        while running > 0 {
            let (number, event) = inbox.recv().expect("this thread holds a sender");
            running -= usize::from(matches!(event, Event::Over(_)));
            let is_open = matches!(event, Event::Opened(..));
            group.hear(number, event, observer);
            if is_open && group.error.is_none() && number + 1 < plans.len() {
                group.answers.push(start(number + 1));
                running += 1;
            }
        }
        RunResult { error: group.error.take(), ..merge::merge(&group.parts) }
    })
}

fn failed(plan: &Plan, error: &anyhow::Error) -> RunResult {
    RunResult { error: Some(Failure::of(error)), ..RunResult::new(plan.options.transport, plan.limits) }
}

struct Group<'a> {
    plans: &'a [Plan],
    /// Each session's result so far.
    parts: Vec<RunResult>,
    answers: Vec<Sender<bool>>,
    steps: Vec<Step>,
    at_barrier: usize,
    /// Each session's points that wait for those of the others.
    points: Vec<VecDeque<Point>>,
    /// The rows that the observer has been given.
    shown: usize,
    /// The first, which the others follow from.
    error: Option<Failure>,
}

impl Group<'_> {
    fn keep(&mut self, number: usize, result: RunResult) {
        if number < self.parts.len() { self.parts[number] = result } else { self.parts.push(result) }
    }

    fn hear(&mut self, number: usize, event: Event, observer: &mut dyn Observer) {
        match event {
            Event::Waiting(port) => {
                let label = |part: &RunResult| Some(format!("{}:{}", part.remote.nic.as_ref()?, part.remote.port?));
                let is_ours = self.parts.iter().any(|part| label(part).as_ref() == Some(&port));
                let may_wait = !is_ours && observer.waiting(&port).is_ok();
                self.answers.get(number).map(|answer| answer.send(may_wait));
            }
            Event::Opened(result, steps) => {
                self.keep(number, *result);
                self.steps = steps;
                if self.parts.len() == self.plans.len() {
                    observer.opened(&merge::merge(&self.parts), &self.steps);
                }
            }
            Event::AtBarrier => {
                self.at_barrier = (self.at_barrier + 1) % self.plans.len();
                if self.at_barrier == 0 {
                    self.points.iter_mut().for_each(VecDeque::clear);
                    self.steps.get(self.shown).inspect(|step| observer.starting(step));
                    self.answers.iter().for_each(|answer| _ = answer.send(true));
                }
            }
            Event::Live(Live::Point(point)) => {
                self.points[number].push_back(point);
                if self.points.iter().all(|points| !points.is_empty())
                    && let Some(sum) = self.points.iter_mut().filter_map(VecDeque::pop_front).reduce(Point::beside)
                {
                    observer.live(Live::Point(sum));
                }
            }
            Event::Live(dip) => observer.live(dip),
            Event::Measured(result) => {
                self.keep(number, *result);
                if self.parts.iter().all(|part| part.results.len() > self.shown) {
                    self.shown += 1;
                    observer.measured(&merge::merge(&self.parts));
                }
            }
            Event::Over(result) => {
                if let Some(error) = &result.error {
                    let nic = self.plans[number].local.nic.as_ref().map_or(String::new(), |nic| format!("{nic}: "));
                    self.error.get_or_insert(Failure::new(error.code, format!("{nic}{error}")));
                    self.answers.clear();
                }
                self.keep(number, *result);
            }
        }
    }
}
