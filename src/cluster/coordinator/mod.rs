//! Real hosts as a testbed: gives their agents orders, and records what comes back.

mod clocks;
mod flows;
mod links;
mod progress;
pub(super) mod ranks;
mod slurm_step;
mod soak_log;

use std::collections::{BTreeSet, HashMap};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::campaign::Testbed;
use super::evidence::{Code, Failure, Measurement, Times};
use super::fleet::Fleet;
use super::hosts::compress;
use super::job::Job;
use super::journal::Journal;
use super::launch::Launch;
use super::protocol::{self, AgentHello, FlowId, Order, Reply, SurveyScope};
use super::question::{Answer, Question};
use super::schedule::Round;
use super::secret::Secret;
use super::settings::duration;
use crate::failure::fail;
use crate::interrupt;
use crate::plan::units::show_duration;
use crate::text::count;
use crate::time::{Timestamp, monotonic};
use clocks::Clocks;
use flows::Flows;
use links::{LinkEvent, Links};
use progress::Progress;
use soak_log::SoakLog;

/// Beyond its duration and its own timeouts, a row may need this long to start a GPU runtime and register memory.
const START_TIMEOUT: Duration = Duration::from_secs(60);
/// How long flows get to hand in what they have, once the user has ended the run.
const INTERRUPT_TIMEOUT: Duration = Duration::from_secs(2);
/// A barrier opens this long after the order is given, and longer for each host, so that all have heard of it.
const START_LEAD: Duration = Duration::from_millis(10);
const START_LEAD_PER_HOST: Duration = Duration::from_micros(100);

/// Inside one NIC, a second without a completion is no accident.
const CHECK_FLOW_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Coordinator {
    links: Links,
    /// The hosts that it starts.
    hosts: Vec<usize>,
    surveyed: BTreeSet<usize>,
    clocks: Clocks,
    timeout: Duration,
    progress: Progress,
    next_flow: FlowId,
    questions: usize,
    /// Of the last question.
    title: String,
    check: Option<CheckTerms>,
}

/// What `check` asks of its coordinator beyond what `accept` does.
#[derive(Clone, Copy)]
pub struct CheckTerms {
    pub began: Instant,
    /// After this long the run ends, whatever hangs.
    pub timeout: Duration,
    /// The survey chooses the kind of memory.
    pub finds_memory: bool,
}

fn barrier_time(orders: usize) -> Duration {
    monotonic() + START_LEAD + START_LEAD_PER_HOST * orders as u32
}

impl Coordinator {
    pub fn new(launch: Launch, hosts: Vec<usize>) -> Self {
        Self {
            timeout: launch.timeout,
            links: Links::new(launch),
            hosts,
            surveyed: BTreeSet::new(),
            clocks: Clocks::new(),
            progress: Progress::new(),
            next_flow: 0,
            questions: 0,
            title: String::new(),
            check: None,
        }
    }

    /// For this node alone. It prints nothing.
    pub fn of_check(terms: CheckTerms) -> Self {
        Self {
            timeout: CHECK_FLOW_TIMEOUT,
            progress: Progress::silent(),
            check: Some(terms),
            ..Self::new(Launch::here(terms.timeout), vec![0])
        }
    }

    /// One driver that hangs leaves `check` half its time for the rest.
    fn row_timeout(&self, round: &Round) -> Duration {
        self.check.map_or(duration(round.seconds) + 3 * self.timeout + START_TIMEOUT, |terms| terms.timeout / 2)
    }

    /// What has come, with `None` for a host that was lost meanwhile. That is on record.
    fn replies(&mut self, journal: &mut Journal) -> Result<Vec<(usize, Option<Reply>)>> {
        if let Some(terms) = self.check.filter(|terms| terms.began.elapsed() > terms.timeout) {
            let (timeout, stage) = (show_duration(terms.timeout), self.progress.title());
            fail!(Timeout, "no end after {timeout}, in {stage}; a driver may hang, so see the kernel's log");
        }
        let events = self.links.events()?;
        let now = monotonic();
        let mut replies = Vec::new();
        for (host, event) in events {
            match event {
                LinkEvent::Reply(Reply::Alive(theirs)) => self.clocks.compare(host, theirs, now),
                LinkEvent::Reply(reply) => replies.push((host, Some(reply))),
                LinkEvent::Lost(reason) => {
                    self.progress.warn(format_args!("{}: {reason}", journal.evidence().hosts[host].name));
                    journal.update_host(host, |record| {
                        (record.lost, record.time) = (Some(reason), Some(Timestamp::now()))
                    });
                    replies.push((host, None));
                }
            }
        }
        Ok(replies)
    }

    /// Waits until each of the `awaited` hosts has given a reply that `take` accepts, or is lost.
    fn gather(
        &mut self,
        mut awaited: BTreeSet<usize>,
        timeout: Option<Duration>,
        journal: &mut Journal,
        mut take: impl FnMut(usize, Reply, &mut Journal) -> bool,
    ) -> Result<()> {
        let began = Instant::now();
        awaited.retain(|host| self.links.is_open(*host));
        self.progress.expect(awaited.len());
        while !awaited.is_empty() {
            interrupt::check()?;
            for (host, reply) in self.replies(journal)? {
                if awaited.contains(&host) && reply.is_none_or(|reply| take(host, reply, journal)) {
                    awaited.remove(&host);
                    self.progress.advance();
                }
            }
            if let Some(timeout) = timeout.filter(|timeout| began.elapsed() > *timeout) {
                for host in &awaited {
                    self.links
                        .lose(*host, &format!("its agent did not finish its work within {} s", timeout.as_secs()));
                }
            }
        }
        Ok(())
    }

    /// Starts the agents.
    fn greet(&mut self, journal: &mut Journal) -> Result<HashMap<usize, AgentHello>> {
        self.progress.begin(format_args!("starting {}", count(self.hosts.len(), "host")));
        self.links
            .start(self.hosts.iter().map(|&host| (host, journal.evidence().hosts[host].name.clone())).collect())?;
        let mut hellos = HashMap::new();
        self.gather(self.hosts.iter().copied().collect(), None, journal, |host, reply, _| {
            let Reply::Hello(hello) = reply else { return false };
            hellos.insert(host, hello);
            true
        })?;
        Ok(hellos)
    }

    /// Whether all agents are on one machine. If only some are, it warns of them.
    fn are_on_one_machine(&self, hellos: &HashMap<usize, AgentHello>, journal: &Journal) -> bool {
        let mut machines: HashMap<&str, Vec<&str>> = HashMap::new();
        for host in self.hosts.iter().filter(|host| hellos.contains_key(host)) {
            machines.entry(&hellos[host].machine).or_default().push(&journal.evidence().hosts[*host].name);
        }
        for twins in machines.values().filter(|twins| twins.len() > 1 && machines.len() > 1) {
            self.progress
                .warn(format_args!("{} are one machine; if they share its NICs, name it once", twins.join(" and ")));
        }
        machines.len() == 1
    }

    /// Tells `hosts` to start their rows at one time, and gives that time.
    fn open_barrier(&mut self, hosts: &BTreeSet<usize>) -> Duration {
        let at = barrier_time(hosts.len());
        for &host in hosts {
            self.links.send(host, &Order::Start { at: self.clocks.on_host(host, at) });
        }
        at
    }

    /// Returns when the job's hosts are idle. A host that died spoils its partner's measurement before its silence is
    /// noticed, so this also makes sure that the judge knows of it.
    fn end_job(&mut self, job: &Job, journal: &mut Journal) -> Result<()> {
        let hosts: BTreeSet<usize> = job.flows.iter().flat_map(|flow| [flow.from.host, flow.to.host]).collect();
        for &host in &hosts {
            self.links.send(host, &Order::End);
        }
        self.gather(hosts, Some(START_TIMEOUT + self.timeout), journal, |_, reply, _| matches!(reply, Reply::Ended))
    }
}

impl Testbed for Coordinator {
    fn survey(&mut self, journal: &mut Journal) -> Result<()> {
        let hellos = self.greet(journal)?;
        let local = self.are_on_one_machine(&hellos, journal);
        self.progress.begin("inventory and doctor");
        let secret = Secret::random()?;
        let settings = &journal.evidence().settings;
        let scope = SurveyScope {
            memory: settings.memory,
            finds_memory: self.check.is_some_and(|terms| terms.finds_memory),
            traffic_class: settings.tclass,
            is_of_a_check: settings.is_a_check,
        };
        for (host, hello) in &hellos {
            self.links.send(*host, &Order::Survey { secret: secret.padded(&hello.pad), local, scope });
        }
        let mut surveyed = BTreeSet::new();
        let timeout = protocol::SURVEY_TIMEOUT + self.timeout;
        self.gather(hellos.into_keys().collect(), Some(timeout), journal, |host, reply, journal| {
            let Reply::Surveyed(survey, memory) = reply else { return false };
            journal.settle_memory(memory);
            journal.update_host(host, |record| (record.survey, record.time) = (Some(*survey), Some(Timestamp::now())));
            surveyed.insert(host)
        })?;
        self.surveyed = surveyed;
        Ok(())
    }

    fn reaches(&self, host: usize) -> bool {
        self.surveyed.contains(&host) && self.links.is_open(host)
    }

    fn ask(
        &mut self,
        title: &str,
        questions: Vec<(usize, Question)>,
        journal: &mut Journal,
    ) -> Result<Vec<(usize, Answer)>> {
        if std::mem::replace(&mut self.title, title.into()) != title {
            self.progress.begin(title);
        }
        self.questions += 1;
        let longest = questions.iter().map(|(_, question)| question.timeout()).max().unwrap_or_default();
        let deadline = Instant::now() + longest + self.timeout;
        let mut awaited: HashMap<usize, String> = HashMap::new();
        for (host, question) in questions.into_iter().filter(|(host, _)| self.reaches(*host)).collect::<Vec<_>>() {
            self.links.send(host, &Order::Ask { number: self.questions, question });
            awaited.insert(host, String::new());
        }
        self.progress.expect(awaited.len());
        let mut answers = Vec::new();
        while !awaited.is_empty() && Instant::now() < deadline {
            interrupt::check()?;
            for (host, reply) in self.replies(journal)? {
                match (reply, awaited.get_mut(&host)) {
                    (Some(Reply::Answer { number, part, is_last }), Some(json)) if number == self.questions => {
                        json.push_str(&part);
                        if is_last {
                            answers.extend(serde_json::from_str(json).ok().map(|answer| (host, answer)));
                            awaited.remove(&host);
                            self.progress.advance();
                        }
                    }
                    (None, _) => drop(awaited.remove(&host)),
                    _ => {}
                }
            }
        }
        answers.sort_by_key(|(host, _)| *host);
        Ok(answers)
    }

    fn run(&mut self, fleet: &Fleet, round: &Round, title: &str, journal: &mut Journal) -> Result<()> {
        let job = Job::new(&journal.evidence().settings, round, fleet, self.timeout)?;
        let measurements = count(job.flows.len(), "measurement");
        let nics = || compress(round.flows.iter().map(|flow| &*fleet.nics[flow.from].id.nic));
        self.progress.begin(match self.check {
            Some(_) => format!("the loopback of {}", nics()),
            None => format!("{title}: {measurements}"),
        });
        self.progress.expect(job.flows.len());
        let mut flows = Flows::new(&job, self.next_flow);
        self.next_flow += job.flows.len();

        let mut soak_log = SoakLog::new(fleet, round);
        let began = self.clocks.timestamp(monotonic());
        let row_timeout = self.row_timeout(round);
        let mut deadline = Instant::now() + row_timeout;
        let mut first_barrier = None;
        let mut is_interrupted = false;
        while !flows.are_over() {
            if interrupt::raised() && !std::mem::replace(&mut is_interrupted, true) {
                flows.interrupt();
                deadline = Instant::now() + INTERRUPT_TIMEOUT;
            }
            for (host, order) in flows.orders.drain(..) {
                self.links.send(host, &order);
            }
            for (host, reply) in self.replies(journal)? {
                match reply {
                    Some(Reply::Live { flow, news }) => {
                        let time = |theirs| self.clocks.timestamp_of_host(host, theirs);
                        if let Some(flow) = flows.open(flow) {
                            soak_log.hear(flow, news, time, journal, &self.progress);
                        }
                    }
                    Some(reply) => flows.hear(reply),
                    None => flows.give_up_on_host(host, &Failure::new(Code::PeerLost, "its host was lost")),
                }
            }
            if Instant::now() > deadline {
                let reason = format!("it did not end within {}", show_duration(row_timeout));
                flows.give_up_on_the_busy(&Failure::new(Code::Other, reason));
            }
            if let Some(hosts) = flows.pass_barrier().filter(|_| !is_interrupted) {
                let at = self.open_barrier(&hosts);
                first_barrier.get_or_insert(self.clocks.timestamp(at));
                deadline = Instant::now() + row_timeout;
            }
            for (index, result) in flows.finished.drain(..) {
                // What an interruption makes of a flow that has no figure yet says nothing of the hardware.
                if is_interrupted && result.reading.gbps.or(result.reading.latency_us).is_none() {
                    continue;
                }
                let host = job.flows[index].from.host;
                if result.emulated.is_some() && journal.evidence().hosts[host].emulated.is_none() {
                    journal.update_host(host, |record| record.emulated = result.emulated);
                }
                let barrier = first_barrier.unwrap_or(began);
                let on_our_clock = |theirs| self.clocks.timestamp_of_host(host, theirs);
                let (started, ended) = result.window.map_or((barrier, self.clocks.timestamp(monotonic())), |window| {
                    (on_our_clock(window.start), on_our_clock(window.end))
                });
                let times = Some(Times { barrier, started, ended });
                journal.record(Measurement::new(fleet, round, index, times, result.reading));
                self.progress.advance();
            }
        }
        soak_log.finish(journal, &self.progress);
        interrupt::check()?;
        self.end_job(&job, journal)
    }
}
