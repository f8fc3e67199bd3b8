//! Real hosts as a testbed: gives their agents orders, and records what comes back.

mod arguments;
mod links;
mod progress;

use std::collections::{HashMap, HashSet};
use std::net::SocketAddr;
use std::time::{Duration, Instant};

use anyhow::Result;

use super::campaign::Testbed;
use super::count;
use super::evidence::{Code, Measurement, Reading};
use super::fleet::Fleet;
use super::journal::Journal;
use super::launch::Launch;
use super::protocol::{self, Order, Reply};
use super::schedule::{Job, Round};
use super::settings::duration;
use links::{Event, Links};
use progress::Progress;

/// Beyond its duration and its own timeouts, a run may need this long to start a GPU runtime and register memory.
const START_PATIENCE: Duration = Duration::from_secs(60);

pub struct Coordinator {
    links: Links,
    /// The hosts that it starts.
    hosts: Vec<usize>,
    servers: HashMap<usize, SocketAddr>,
    timeout: Duration,
    progress: Progress,
    next_id: usize,
}

impl Coordinator {
    pub fn new(launch: Launch, hosts: Vec<usize>) -> Self {
        let timeout = launch.timeout;
        Self {
            links: Links::new(launch),
            hosts,
            servers: HashMap::new(),
            timeout,
            progress: Progress::new(),
            next_id: 0,
        }
    }

    /// The replies that have come. A host that was lost meanwhile is on record.
    fn replies(&mut self, journal: &mut Journal) -> Result<Vec<(usize, Reply)>> {
        crate::interrupt::check()?;
        let mut replies = Vec::new();
        for (host, event) in self.links.events()? {
            match event {
                Event::Reply(reply) => replies.push((host, reply)),
                Event::Lost(reason) => {
                    self.progress.warn(format_args!("{}: {reason}", journal.evidence().hosts[host].name));
                    journal.update_host(host, |record| record.lost = Some(reason));
                }
            }
        }
        Ok(replies)
    }

    /// Waits until each of `hosts` has given a reply that `take` accepts, or is lost.
    fn gather(
        &mut self,
        hosts: impl IntoIterator<Item = usize>,
        patience: Option<Duration>,
        journal: &mut Journal,
        mut take: impl FnMut(usize, Reply, &mut Journal) -> bool,
    ) -> Result<()> {
        let (began, mut awaited) = (Instant::now(), HashMap::<usize, usize>::new());
        hosts.into_iter().for_each(|host| *awaited.entry(host).or_default() += 1);
        self.progress.expect(awaited.values().sum());
        while !awaited.is_empty() {
            for (host, reply) in self.replies(journal)? {
                if let Some(left) = awaited.get_mut(&host).filter(|left| **left > 0)
                    && take(host, reply, journal)
                {
                    *left -= 1;
                    self.progress.advance();
                }
            }
            awaited.retain(|host, left| *left > 0 && self.links.is_open(*host));
            if let Some(patience) = patience.filter(|patience| began.elapsed() > *patience) {
                let reason = format!("its agent did not finish its work within {} s", patience.as_secs());
                awaited.keys().for_each(|host| self.links.lose(*host, &reason));
            }
        }
        Ok(())
    }

    /// Starts the agents, and says whether they are all on one machine.
    fn greet(&mut self, journal: &mut Journal) -> Result<bool> {
        self.progress.begin(format_args!("starting {}", count(self.hosts.len(), "host")));
        self.links
            .start(self.hosts.iter().map(|&host| (host, journal.evidence().hosts[host].name.clone())).collect())?;
        let mut machines: HashMap<String, Vec<usize>> = HashMap::new();
        self.gather(self.hosts.clone(), None, journal, |host, reply, _| {
            let Reply::Hello { machine, .. } = reply else { return false };
            machines.entry(machine).or_default().push(host);
            true
        })?;
        for twins in machines.values().filter(|twins| twins.len() > 1 && machines.len() > 1) {
            let names: Vec<_> = twins.iter().map(|host| journal.evidence().hosts[*host].name.as_str()).collect();
            self.progress
                .warn(format_args!("{} are one machine; if they share its NICs, name it once", names.join(" and ")));
        }
        Ok(machines.len() == 1)
    }

    /// A host that dies spoils its partner's measurement before its silence is noticed. The judge must know first.
    fn call_the_roll(&mut self, hosts: HashSet<usize>, journal: &mut Journal) -> Result<()> {
        self.gather(hosts, None, journal, |_, _, _| true)
    }
}

impl Testbed for Coordinator {
    fn survey(&mut self, journal: &mut Journal) -> Result<()> {
        let (local, memory) = (self.greet(journal)?, journal.evidence().settings.memory);
        self.progress.begin("inventory and doctor");
        let start = Order::Start { token: protocol::secret()?, local, memory };
        self.hosts.iter().for_each(|host| self.links.send(*host, &start));
        let (mut servers, patience) = (HashMap::new(), 2 * protocol::SURVEY_PATIENCE + self.timeout);
        self.gather(self.hosts.clone(), Some(patience), journal, |host, reply, journal| {
            let Reply::Ready { server, survey } = reply else { return false };
            servers.insert(host, server);
            journal.update_host(host, |record| record.survey = Some(survey));
            true
        })?;
        self.servers = servers;
        Ok(())
    }

    fn reaches(&self, host: usize) -> bool {
        self.servers.contains_key(&host) && self.links.is_open(host)
    }

    fn run(&mut self, fleet: &Fleet, round: &Round, place: (usize, usize), journal: &mut Journal) -> Result<()> {
        let jobs = count(round.jobs.len(), "measurement");
        self.progress.begin(format_args!("{}, round {} of {}: {jobs}", round.stage.name(), place.0, place.1));
        let host_of = |nic: usize| fleet.nics[nic].host;
        let patience = duration(round.seconds) + 3 * self.timeout + START_PATIENCE;
        let mut open: HashMap<usize, Job> = (self.next_id..).zip(round.jobs.iter().copied()).collect();
        self.next_id += open.len();
        for (&id, job) in &open {
            let server = self.servers[&host_of(job.to)];
            let runs = arguments::of(fleet, round, job, server, &journal.evidence().settings, self.timeout);
            self.links.send(host_of(job.from), &Order::Measure { id, runs, seconds: patience.as_secs() });
        }

        let record = |job: Job, reading, journal: &mut Journal| {
            let (from, to) = (fleet.nics[job.from].endpoint.clone(), fleet.nics[job.to].endpoint.clone());
            journal.record(Measurement { stage: round.stage, memory: job.memory, from, to, reading });
        };
        let (clients, mut doubted) = (round.jobs.iter().map(|job| host_of(job.from)), HashSet::new());
        let patience = patience * round.tests.len() as u32 + self.timeout;
        self.gather(clients, Some(patience), journal, |host, reply, journal| {
            let Reply::Measured { id, reading, emulated } = reply else { return false };
            let Some(job) = open.remove(&id) else { return false };
            if emulated.is_some() && journal.evidence().hosts[host].emulated.is_none() {
                journal.update_host(host, |record| record.emulated = emulated);
            }
            doubted.extend(reading.error.is_some().then(|| host_of(job.to)));
            record(job, reading, journal);
            true
        })?;
        open.into_values().for_each(|job| record(job, Reading::failed(Code::PeerLost, "its host was lost"), journal));
        self.call_the_roll(doubted, journal)
    }
}
