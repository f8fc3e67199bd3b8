//! The connections to all agents: starting them, hearing them, giving them up and ending them.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::net::TcpStream;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::errno::Errno;
use nix::poll::poll;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;

use crate::cluster::hosts::node;
use crate::cluster::launch::pipe::{LastWords, Pipe};
use crate::cluster::launch::slurm::{self, Heard, Step};
use crate::cluster::launch::{Binary, Launch, Launcher};
use crate::cluster::protocol::{self, Door, Order, Reply};
use crate::failure::fail;

/// Logins under way at once. More would only slow each other past their deadlines.
const LOGINS: usize = 128;
const HEARTBEAT: Duration = Duration::from_secs(10);
/// For launchers to end by themselves, and again after SIGTERM.
const GRACE: Duration = Duration::from_secs(3);

pub enum Event {
    Reply(Reply),
    Lost(String),
}

struct Link {
    pipe: Option<Pipe>,
    /// When it last gave a sign of life.
    heard: Instant,
    greeted: bool,
    last_words: LastWords,
}

/// A greeting that waits for the connection to its agent's door.
type Knock = (usize, Reply, Result<Pipe, String>);

pub struct Links {
    launch: Launch,
    unstarted: VecDeque<(usize, String)>,
    open: BTreeMap<usize, Link>,
    /// Launchers that have been hung up on.
    closing: Vec<Pipe>,
    step: Option<(Step, HashMap<String, usize>)>,
    knocks: (Sender<Knock>, Receiver<Knock>),
    events: Vec<(usize, Event)>,
    spoke: Instant,
}

impl Link {
    fn new(pipe: Option<Pipe>) -> Self {
        Self { pipe, heard: Instant::now(), greeted: false, last_words: LastWords::default() }
    }
}

impl Links {
    pub fn new(launch: Launch) -> Self {
        let (unstarted, open, closing, step, events) = Default::default();
        Self { launch, unstarted, open, closing, step, knocks: mpsc::channel(), events, spoke: Instant::now() }
    }

    pub fn start(&mut self, hosts: Vec<(usize, String)>) -> Result<()> {
        let (needed, (_, most)) = (3 * hosts.len() as u64 + 64, getrlimit(Resource::RLIMIT_NOFILE)?);
        if most < needed {
            fail!(
                Usage,
                "{} hosts need {needed} open files and the hard limit is {most}; raise `ulimit -Hn`",
                hosts.len()
            );
        }
        if getrlimit(Resource::RLIMIT_NOFILE)?.0 < needed {
            setrlimit(Resource::RLIMIT_NOFILE, needed, most)?;
        }
        match self.launch.launcher {
            Launcher::Slurm => self.start_step(&hosts)?,
            _ => self.unstarted = hosts.into(),
        }
        Ok(())
    }

    fn start_step(&mut self, hosts: &[(usize, String)]) -> Result<()> {
        if hosts.is_empty() {
            return Ok(());
        }
        let unavailable = slurm::unavailable(&hosts.iter().map(|(_, name)| name.as_str()).collect::<Vec<_>>());
        let (mut names, mut nodes) = (Vec::new(), HashMap::new());
        for (host, name) in hosts {
            if let Some(state) = unavailable.get(node(name)) {
                self.events.push((*host, Event::Lost(format!("Slurm says that it is {state}; try --launch ssh"))));
                continue;
            }
            self.open.insert(*host, Link::new(None));
            nodes.insert(node(name).to_owned(), *host);
            names.push(name.as_str());
        }
        if !names.is_empty() {
            self.step = Some((Step::start(&self.launch, &names)?, nodes));
        }
        Ok(())
    }

    fn log_in(&mut self) -> Result<()> {
        let under_way = self.open.values().filter(|link| !link.greeted).count();
        for _ in under_way..LOGINS {
            let Some((host, name)) = self.unstarted.pop_front() else { break };
            let mut command = self.launch.command(&name)?;
            match Pipe::spawn(&mut command) {
                Ok(mut pipe) => {
                    if let Binary::Sent(bytes) = &self.launch.binary {
                        pipe.send(bytes.clone());
                    }
                    self.open.insert(host, Link::new(Some(pipe)));
                }
                Err(error) => {
                    self.events.push((host, Event::Lost(format!("cannot run {:?}: {error}", command.get_program()))))
                }
            }
        }
        Ok(())
    }

    /// False once its loss has been among the events. Hosts are started in the order of their indices.
    pub fn is_open(&self, host: usize) -> bool {
        self.open.contains_key(&host)
            || self.unstarted.binary_search_by_key(&host, |(host, _)| *host).is_ok()
            || self.events.iter().any(|(other, _)| *other == host)
    }

    pub fn send(&mut self, host: usize, order: &Order) {
        if let Some(pipe) = self.open.get_mut(&host).filter(|link| link.greeted).and_then(|link| link.pipe.as_mut()) {
            pipe.send(protocol::encode(order).into_bytes().into());
        }
    }

    pub fn lose(&mut self, host: usize, reason: &str) {
        let Some(mut link) = self.open.remove(&host) else { return };
        if let Some(mut pipe) = link.pipe {
            let said: Vec<String> = pipe.lines().into_iter().chain(pipe.unfinished_lines()).collect();
            said.iter()
                .filter(|line| protocol::decode::<Reply>(line).is_none())
                .for_each(|line| link.last_words.hear(line));
            self.close(pipe);
        }
        self.events.push((host, Event::Lost(link.last_words.after(reason))));
    }

    /// Waits a moment, and gives what has happened. Every link is read before any is judged to be silent.
    pub fn events(&mut self) -> Result<Vec<(usize, Event)>> {
        self.log_in()?;
        for host in self.wait()? {
            self.read(host);
        }
        self.read_step()?;
        while let Ok((host, hello, pipe)) = self.knocks.1.try_recv() {
            match (pipe, self.open.get_mut(&host)) {
                (Ok(pipe), Some(link)) => {
                    link.pipe = Some(pipe);
                    self.take(host, hello);
                }
                (Err(reason), _) => self.lose(host, &reason),
                _ => {}
            }
        }
        self.give_up_on_the_silent();
        if self.spoke.elapsed() > HEARTBEAT {
            self.spoke = Instant::now();
            self.open.keys().copied().collect::<Vec<_>>().into_iter().for_each(|host| self.send(host, &Order::Alive));
        }
        Ok(std::mem::take(&mut self.events))
    }

    /// The hosts that have something to read or room to write.
    fn wait(&self) -> Result<Vec<usize>> {
        // Letting lines gather keeps the coordinator off the cores of a host that is also under test.
        std::thread::sleep(Duration::from_millis(2));
        let pipes = self.open.iter().filter_map(|(host, link)| Some((Some(*host), link.pipe.as_ref()?)));
        let pipes = pipes.chain(self.step.iter().map(|(step, _)| (None, &step.pipe)));
        let (hosts, mut waits): (Vec<_>, Vec<_>) =
            pipes.flat_map(|(host, pipe)| pipe.waits().map(move |wait| (host, wait))).unzip();
        while let Err(error) = poll(&mut waits, 50u8) {
            if error != Errno::EINTR {
                return Err(error.into());
            }
        }
        let mut ready: Vec<usize> = hosts
            .into_iter()
            .zip(waits)
            .filter(|(_, wait)| wait.any() != Some(false))
            .filter_map(|(host, _)| host)
            .collect();
        ready.dedup();
        Ok(ready)
    }

    fn read(&mut self, host: usize) {
        let Some(Link { pipe: Some(pipe), heard, greeted, .. }) = self.open.get_mut(&host) else { return };
        if pipe.flush() && !*greeted {
            *heard = Instant::now();
        }
        let (lines, is_closed) = (pipe.lines(), pipe.is_closed());
        lines.iter().for_each(|line| self.hear(host, line));
        if let Some(link) = self.open.get(&host).filter(|_| is_closed) {
            self.lose(host, if link.greeted { "its agent ended during the run" } else { "its agent did not start" });
        }
    }

    fn read_step(&mut self) -> Result<()> {
        let Some((mut step, nodes)) = self.step.take() else { return Ok(()) };
        for (node, heard) in step.heard() {
            match (nodes.get(&node), heard) {
                (Some(&host), Heard::Line(line)) => self.hear(host, &line),
                (Some(&host), Heard::Ended(status)) => {
                    self.lose(host, &format!("its agent ended with status {status}"))
                }
                (None, _) => {}
            }
        }
        let since = if step.is_launched() { step.stirred } else { Instant::now() };
        self.open.values_mut().filter(|link| !link.greeted).for_each(|link| link.heard = link.heard.max(since));
        if !step.is_launched() && (step.pipe.is_closed() || step.stirred.elapsed() > self.launch.greeting_patience()) {
            return self.start_step_again(step, nodes);
        } else if step.pipe.is_closed() {
            let reason = step.last_words.after("srun ended");
            nodes.values().for_each(|host| self.lose(*host, &reason));
        }
        self.step = Some((step, nodes));
        Ok(())
    }

    /// One node that cannot be started makes srun end the step on all, so the others get another.
    fn start_step_again(&mut self, mut step: Step, nodes: HashMap<String, usize>) -> Result<()> {
        step.heard();
        let (begun, reason) = (step.begun(), step.last_words.after("Slurm did not start its agent"));
        let nodes = nodes.into_iter().map(|(node, host)| (host, node));
        let (mut hosts, dead): (Vec<_>, Vec<_>) = nodes.partition(|(_, node)| begun.contains(node.as_str()));
        dead.iter().for_each(|(host, _)| self.lose(*host, &reason));
        self.close(step.pipe);
        hosts.sort_unstable();
        hosts.iter().for_each(|(host, _)| drop(self.open.remove(host)));
        self.start_step(&hosts)
    }

    fn close(&mut self, mut pipe: Pipe) {
        pipe.hang_up();
        // A stopped process must run to take its signal, and to end its children.
        [Signal::SIGTERM, Signal::SIGCONT].into_iter().for_each(|signal| pipe.signal(signal));
        self.closing.push(pipe);
    }

    fn hear(&mut self, host: usize, line: &str) {
        let Some(link) = self.open.get_mut(&host) else { return };
        match protocol::decode(line) {
            None => link.last_words.hear(line),
            Some(Err(error)) => self.lose(host, &format!("its binary is incompatible ({error}); try --copy-binary")),
            Some(Ok(Reply::Failed(reason))) => self.lose(host, &reason),
            Some(Ok(Reply::Hello { protocol: theirs, version, .. })) if theirs != protocol::VERSION => {
                let ours = protocol::VERSION;
                self.lose(
                    host,
                    &format!(
                        "its binary is incompatible: {version} speaks protocol {theirs}, not {ours}; try --copy-binary"
                    ),
                );
            }
            Some(Ok(Reply::Hello { protocol, version, machine, door: Some(door) })) => {
                link.heard = Instant::now();
                self.knock(host, Reply::Hello { protocol, version, machine, door: None }, door);
            }
            Some(Ok(reply)) => self.take(host, reply),
        }
    }

    fn take(&mut self, host: usize, reply: Reply) {
        let Some(link) = self.open.get_mut(&host) else { return };
        // What came before the greeting was a banner, and explains nothing that goes wrong later.
        if !std::mem::replace(&mut link.greeted, true) {
            link.last_words = LastWords::default();
        }
        link.heard = Instant::now();
        self.events.push((host, Event::Reply(reply)));
    }

    fn knock(&self, host: usize, hello: Reply, Door { address, key }: Door) {
        let (knocks, timeout) = (self.knocks.0.clone(), self.launch.timeout);
        std::thread::spawn(move || {
            let mut pipe = TcpStream::connect_timeout(&address, timeout).and_then(Pipe::over);
            pipe.iter_mut().for_each(|pipe| pipe.send(key.as_bytes().into()));
            let reason =
                |error| format!("cannot reach its agent at {address}: {error}; try --interface, or --launch ssh");
            let _ = knocks.send((host, hello, pipe.map_err(reason)));
        });
    }

    fn give_up_on_the_silent(&mut self) {
        let patience = |link: &Link| if link.greeted { self.launch.timeout } else { self.launch.greeting_patience() };
        let silent = self.open.iter().filter(|(_, link)| link.heard.elapsed() > patience(link));
        let reason = |link: &Link| {
            let reason = format!("no answer for {:?}", patience(link));
            match (link.greeted, &self.step) {
                (true, _) => format!("{reason}: it is frozen, or cut off"),
                (false, Some(_)) => format!("{reason} after Slurm had started it"),
                (false, None) => format!("{reason} while logging in, which must need no password"),
            }
        };
        let silent: Vec<_> = silent.map(|(host, link)| (*host, reason(link))).collect();
        silent.into_iter().for_each(|(host, reason)| self.lose(host, &reason));
    }
}

/// An agent ends when its input does. Signals are for launchers that cannot pass that on.
impl Drop for Links {
    fn drop(&mut self) {
        let open = std::mem::take(&mut self.open).into_values().filter_map(|link| link.pipe);
        let mut pipes: Vec<Pipe> =
            open.chain(self.closing.drain(..)).chain(self.step.take().map(|(step, _)| step.pipe)).collect();
        pipes.iter_mut().for_each(Pipe::hang_up);
        for signal in [Signal::SIGTERM, Signal::SIGKILL] {
            let began = Instant::now();
            while began.elapsed() < GRACE && !pipes.iter().all(Pipe::has_ended) {
                std::thread::sleep(Duration::from_millis(5));
            }
            pipes.iter().filter(|pipe| !pipe.has_ended()).for_each(|pipe| pipe.signal(signal));
        }
        pipes.iter_mut().for_each(Pipe::reap);
    }
}
