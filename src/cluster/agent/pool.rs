//! An agent's worker processes: one for each NIC and kind of memory, kept from one job to the next.
//!
//! A GPU runtime takes seconds to start, so it is started once. It may also abort, so it has a process of its own,
//! which is started again for the next flow.

use std::collections::{BTreeMap, HashSet};
use std::io::{BufRead, BufReader};
use std::net::SocketAddr;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Stdio};
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;

use super::worker::{MAX_FRAME, Setup, Task, WorkerReport};
use crate::cluster::evidence::{Code, Failure, Kind};
use crate::cluster::launch::last_words::LastWords;
use crate::cluster::protocol::{FlowId, Reply, SurveyScope};
use crate::plan::{Accelerator, NicChoice, Placement, Plan};
use crate::process;
use crate::protocol::frame;
use crate::session::mesh::{RankPlan, Step};
use crate::verbs::NO_SCATTER_TO_CQE;

/// A worker whose flow is not over this long after its job has ended is stuck, and is killed.
const GRACE: Duration = Duration::from_secs(5);
/// How long a worker's exit status and last words are waited for, once its socket has closed.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);

/// A worker's number, and its report or, once it has ended, its last words.
pub struct WorkerEvent(usize, Result<WorkerReport, LastWords>);

#[derive(PartialEq)]
enum Duty {
    Survey,
    Flows(Option<NicChoice>, Kind),
    /// All flows through a GPU that only one process can use, by its index.
    ExclusiveGpu(usize),
}

struct WorkerProcess {
    duty: Duty,
    child: Child,
    socket: UnixStream,
    /// Those that it has an end of.
    flows: HashSet<FlowId>,
    /// An error may have left its runtime unusable.
    is_tainted: bool,
}

pub struct Pool {
    setup: Setup,
    notify: Arc<dyn Fn(WorkerEvent) + Send + Sync>,
    workers: BTreeMap<usize, WorkerProcess>,
    started: usize,
    /// By index, as the survey found them.
    exclusive_gpus: HashSet<usize>,
    /// Since when the job has been ending.
    ending: Option<Instant>,
    replies: Vec<Reply>,
}

impl Pool {
    /// `notify` is called on other threads, and its events go to [`Pool::hear`].
    pub fn new(setup: Setup, notify: impl Fn(WorkerEvent) + Send + Sync + 'static) -> Self {
        Self {
            setup,
            notify: Arc::new(notify),
            workers: BTreeMap::new(),
            started: 0,
            exclusive_gpus: HashSet::new(),
            ending: None,
            replies: Vec::new(),
        }
    }

    pub fn survey(&mut self, scope: SurveyScope) -> Result<()> {
        self.worker_for(Duty::Survey, scope.memory)?.tell(&Task::Survey(scope));
        Ok(())
    }

    pub fn listen(&mut self, flow: FlowId, placement: &Placement, watches_counters: bool) {
        let watched = placement.nic.clone().filter(|_| watches_counters);
        self.assign(flow, placement, &Task::Listen { flow, watched });
    }

    pub fn connect(&mut self, flow: FlowId, plan: Box<Plan>, peer: Option<SocketAddr>) {
        self.assign(flow, &plan.local.clone(), &Task::Connect { flow, plan, peer });
    }

    pub fn open(&mut self, rank: FlowId, plan: Box<RankPlan>) {
        self.assign(rank, &plan.placement.clone(), &Task::Open { rank, plan });
    }

    /// A rank that is gone has been reported as broken.
    pub fn step(&mut self, rank: FlowId, step: Step) {
        if let Some(worker) = self.workers.values().find(|worker| worker.flows.contains(&rank)) {
            worker.tell(&Task::Step { rank, step });
        }
    }

    pub fn start(&mut self, at: Duration) {
        self.tell_the_busy(&Task::Start(at));
    }

    pub fn interrupt(&mut self) {
        self.tell_the_busy(&Task::Interrupt);
    }

    pub fn end_job(&mut self) {
        self.tell_the_busy(&Task::Cancel);
        self.ending = Some(Instant::now());
    }

    fn tell_the_busy(&self, task: &Task) {
        for worker in self.workers.values().filter(|worker| !worker.flows.is_empty()) {
            worker.tell(task);
        }
    }

    fn assign(&mut self, flow: FlowId, placement: &Placement, task: &Task) {
        let duty = match placement.memory.as_ref().and_then(|memory| memory.accelerator.as_ref()) {
            Some(Accelerator::Index(index)) if self.exclusive_gpus.contains(index) => Duty::ExclusiveGpu(*index),
            _ => Duty::Flows(placement.nic.clone(), placement.kind()),
        };
        match self.worker_for(duty, placement.kind()) {
            Ok(worker) => {
                worker.flows.insert(flow);
                worker.tell(task);
            }
            Err(error) => self.replies.push(Reply::Broken { flow, failure: Failure::of(&error) }),
        }
    }

    fn worker_for(&mut self, duty: Duty, memory: Kind) -> Result<&mut WorkerProcess> {
        let known = self.workers.iter().find(|(_, worker)| worker.duty == duty).map(|(number, _)| *number);
        let number = match known {
            Some(number) => number,
            None => self.spawn(duty, memory).context("cannot start a worker process")?,
        };
        Ok(self.workers.get_mut(&number).expect("it was found or added"))
    }

    fn spawn(&mut self, duty: Duty, memory: Kind) -> Result<usize> {
        let (socket, theirs) = UnixStream::pair()?;
        let mut command = process::own_binary();
        command.args(["agent", "--worker"]).envs((memory != Kind::Host).then_some(NO_SCATTER_TO_CQE));
        // Vendors' libraries print on stdout, which is the agent's line to the coordinator.
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null()).stderr(Stdio::piped());
        let mut child = process::end_with_parent(process::without_terminal(&mut command), Signal::SIGKILL).spawn()?;
        let stderr = BufReader::new(child.stderr.take().expect("it is piped"));
        self.started += 1;
        let number = self.started;
        let worker = WorkerProcess { duty, child, socket, flows: HashSet::new(), is_tainted: false };
        let _ = frame::write(&worker.socket, &self.setup);

        let (last_words, said) = std::sync::mpsc::channel();
        thread::Builder::new().spawn(move || {
            let mut words = LastWords::default();
            for line in stderr.split(b'\n').map_while(Result::ok) {
                words.hear(&String::from_utf8_lossy(&line));
            }
            last_words.send(words)
        })?;
        let reports = worker.socket.try_clone()?;
        let notify = self.notify.clone();
        thread::Builder::new().spawn(move || {
            while let Ok(report) = frame::read(&reports, MAX_FRAME) {
                notify(WorkerEvent(number, Ok(report)));
            }
            notify(WorkerEvent(number, Err(said.recv_timeout(EXIT_TIMEOUT).unwrap_or_default())));
        })?;
        self.workers.insert(number, worker);
        Ok(number)
    }

    /// An error is one that the agent cannot go on after.
    pub fn hear(&mut self, WorkerEvent(number, event): WorkerEvent) -> Result<()> {
        let Some(worker) = self.workers.get_mut(&number) else { return Ok(()) };
        match event {
            Ok(WorkerReport::Reply(reply)) => {
                // The survey opened every GPU, and must not keep them.
                if let Reply::Surveyed(survey, _) = &reply {
                    let gpus = survey.ports.iter().flat_map(|port| &port.gpus);
                    self.exclusive_gpus = gpus.filter(|gpu| gpu.is_exclusive).map(|gpu| gpu.index).collect();
                    self.dismiss(number);
                }
                self.replies.push(reply);
            }
            Ok(WorkerReport::Over { flow, error }) => {
                worker.flows.remove(&flow);
                worker.is_tainted |= error.is_some_and(taints);
            }
            Err(last_words) => {
                let reason = last_words.after(&worker.exit());
                if worker.duty == Duty::Survey {
                    bail!("its survey failed: {reason}");
                }
                let failure = Failure::new(Code::Other, reason);
                self.replies.extend(worker.flows.iter().map(|&flow| Reply::Broken { flow, failure: failure.clone() }));
                self.dismiss(number);
            }
        }
        Ok(())
    }

    /// What there is to tell the coordinator now.
    pub fn replies(&mut self) -> Vec<Reply> {
        let is_idle = self.workers.values().all(|worker| worker.flows.is_empty());
        if self.ending.take_if(|since| is_idle || since.elapsed() > GRACE).is_some() {
            let unfit = self.workers.iter().filter(|(_, worker)| worker.is_tainted || !worker.flows.is_empty());
            for number in unfit.map(|(number, _)| *number).collect::<Vec<_>>() {
                self.dismiss(number);
            }
            self.replies.push(Reply::Ended);
        }
        std::mem::take(&mut self.replies)
    }

    fn dismiss(&mut self, number: usize) {
        if let Some(WorkerProcess { mut child, .. }) = self.workers.remove(&number) {
            let _ = child.kill();
            // A process that is stuck in a driver cannot be killed, so only another thread may wait for it.
            let _ = thread::Builder::new().spawn(move || child.wait());
        }
    }
}

impl WorkerProcess {
    /// A worker that has died cannot be told. Its end is among the events.
    fn tell(&self, task: &Task) {
        let _ = frame::write(&self.socket, task);
    }

    /// How it ended, in words.
    fn exit(&mut self) -> String {
        let began = Instant::now();
        while began.elapsed() < EXIT_TIMEOUT {
            if let Ok(Some(status)) = self.child.try_wait() {
                return format!("its process ended with {status}");
            }
            thread::sleep(Duration::from_millis(5));
        }
        "its process ended".into()
    }
}

/// Errors of the path or of the peer leave this process as it was. A CUDA context stays broken after others.
fn taints(code: Code) -> bool {
    !matches!(code, Code::Completion | Code::Timeout | Code::NoPath | Code::PortDown | Code::PeerLost | Code::Connect)
}
