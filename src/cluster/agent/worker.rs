//! A worker process. It takes tasks from its agent on stdin, which is a socket, and runs each end of a flow on a thread.

use std::collections::HashMap;
use std::net::{IpAddr, SocketAddr};
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;
use std::sync::mpsc::{self, Receiver, TryRecvError};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::{counter_watch, digest, survey};
use crate::cluster::evidence::{Code, Failure};
use crate::cluster::protocol::{FlowId, FlowResult, News, Reply, SurveyScope};
use crate::cluster::secret::Secret;

use crate::failure::{catch_panic, failure};
use crate::machine::pairing::PairMap;
use crate::measure::result::RunResult;
use crate::measure::row::NicDip;
use crate::measure::series::Point;
use crate::measure::stop::StopSignal;
use crate::net;
use crate::plan::{NicChoice, Plan};
use crate::protocol::{frame, greeting};
use crate::session::client::{self, Live, Observer};
use crate::session::loopback;
use crate::session::mesh::{self, RankPlan, Step};
use crate::session::server::{Defaults, Session};
use crate::time::monotonic;

pub(super) const MAX_FRAME: u32 = 16 << 20;

/// A worker's first message.
#[derive(Serialize, Deserialize)]
pub(super) struct Setup {
    pub secret: Secret,
    /// Where other hosts reach this one.
    pub address: IpAddr,
}

#[derive(Serialize, Deserialize)]
pub(super) enum Task {
    Survey(SurveyScope),
    Listen {
        flow: FlowId,
        /// The port whose counters are told of.
        watched: Option<NicChoice>,
    },
    Connect {
        flow: FlowId,
        plan: Box<Plan>,
        peer: Option<SocketAddr>,
    },
    Open {
        rank: FlowId,
        plan: Box<RankPlan>,
    },
    Step {
        rank: FlowId,
        step: Step,
    },
    Start(Duration),
    /// Stop waiting for peers and barriers.
    Cancel,
    /// The same, and cut short what is running.
    Interrupt,
}

#[derive(Serialize, Deserialize)]
pub(super) enum WorkerReport {
    /// For the coordinator.
    Reply(Reply),
    /// This end of the flow has let go of all that it held.
    Over { flow: FlowId, error: Option<Code> },
}

struct Worker {
    setup: Setup,
    pairs: PairMap,
    agent: Mutex<UnixStream>,
}

/// The times at which a flow's rows start. It closes when the flow is cancelled.
type Starts = Receiver<Duration>;

/// The way to a rank's thread. Dropping it stops the rank.
struct RankHandle {
    steps: mpsc::Sender<Step>,
    stop: Arc<StopSignal>,
}

impl Drop for RankHandle {
    fn drop(&mut self) {
        self.stop.raise_alarm();
    }
}

pub fn run(pairs: PairMap) -> Result<()> {
    crate::process::restore_name()?;
    let socket = UnixStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let worker =
        Arc::new(Worker { setup: frame::read(&socket, MAX_FRAME)?, pairs, agent: Mutex::new(socket.try_clone()?) });
    let (mut flows, mut ranks) = (Vec::new(), HashMap::new());
    while let Ok(task) = frame::read(&socket, MAX_FRAME) {
        match task {
            Task::Survey(scope) => {
                let (survey, memory) = survey::survey(scope, &worker.pairs)?;
                worker.reply(Reply::Surveyed(Box::new(survey), memory));
            }
            Task::Listen { flow, watched } => {
                flows.push(worker.spawn(flow, move |worker, starts| worker.serve(flow, watched, starts))?);
            }
            Task::Connect { flow, plan, peer } => {
                flows.push(worker.spawn(flow, move |worker, starts| Ok(worker.send(flow, &plan, peer, starts)))?);
            }
            Task::Start(at) => flows.retain(|starts| starts.send(at).is_ok()),
            Task::Open { rank, plan } => drop(ranks.insert(rank, worker.open(rank, *plan)?)),
            Task::Step { rank, step } => drop(ranks.get(&rank).map(|handle| handle.steps.send(step))),
            Task::Cancel => {
                flows.clear();
                ranks.clear();
            }
            Task::Interrupt => {
                crate::interrupt::raise();
                flows.clear();
            }
        }
    }
    Ok(())
}

impl Worker {
    fn report(&self, report: &WorkerReport) {
        // Without its agent, this process is about to be killed.
        let _ = frame::write(&*self.agent.lock().expect("no holder panics"), report);
    }

    fn reply(&self, reply: Reply) {
        self.report(&WorkerReport::Reply(reply));
    }

    /// Runs one end of a flow. `end` gives the code of the error that its run ended with.
    fn spawn(
        self: &Arc<Self>,
        flow: FlowId,
        end: impl FnOnce(&Self, Starts) -> Result<Option<Code>> + Send + 'static,
    ) -> Result<mpsc::Sender<Duration>> {
        let (sender, starts) = mpsc::channel();
        let worker = self.clone();
        std::thread::Builder::new().spawn(move || {
            let error = catch_panic(|| end(&worker, starts)).unwrap_or_else(|error| {
                worker.reply(Reply::Broken { flow, failure: Failure::of(&error) });
                Some(Code::Other)
            });
            worker.report(&WorkerReport::Over { flow, error });
        })?;
        Ok(sender)
    }

    fn open(self: &Arc<Self>, rank: FlowId, plan: RankPlan) -> Result<RankHandle> {
        let ((steps, inbox), stop) = (mpsc::channel(), Arc::<StopSignal>::default());
        let handle = RankHandle { steps, stop: stop.clone() };
        self.spawn(rank, move |worker, _| {
            let answer = |answer| worker.reply(Reply::Answered { rank, answer });
            mesh::run(plan, &worker.pairs, &inbox, &stop, &answer).map(|()| None)
        })?;
        Ok(handle)
    }

    fn serve(&self, flow: FlowId, watched: Option<NicChoice>, starts: Starts) -> Result<Option<Code>> {
        let listener = net::bind(Some(self.setup.address), 0)?;
        self.reply(Reply::Listening { flow, address: listener.local_addr()? });
        let is_cancelled = || starts.try_recv() == Err(TryRecvError::Disconnected);
        let Some(socket) = greeting::admit_first(&listener, &self.setup.secret.token(), is_cancelled) else {
            return Ok(None);
        };
        drop(listener);
        let serve = || Session::hear(socket, &Defaults::default())?.serve(&self.pairs, None, drop);
        let result = match watched {
            Some(port) => counter_watch::beside(&port, |news| self.reply(Reply::Live { flow, news }), serve)?,
            None => serve()?,
        };
        Ok(result.error.map(|error| error.code))
    }

    fn send(&self, flow: FlowId, plan: &Plan, peer: Option<SocketAddr>, starts: Starts) -> Option<Code> {
        let mut sender = Sender { worker: self, flow, starts, so_far: FlowResult::default(), points: 0 };
        let result = match peer {
            None => loopback::run(plan, &self.pairs, &mut sender),
            Some(peer) => {
                let token = self.setup.secret.token();
                let connect = |plan: &_| client::connect(&peer.ip().to_string(), peer.port(), Some(&token), plan);
                client::run(plan, &self.pairs, connect, &mut sender)
            }
        };
        sender.measured(&result);
        self.reply(Reply::Measured { flow, result: sender.so_far });
        result.error.map(|error| error.code)
    }
}

/// Holds the sending end of a flow at each barrier.
struct Sender<'a> {
    worker: &'a Worker,
    flow: FlowId,
    starts: Starts,
    so_far: FlowResult,
    points: u64,
}

impl Observer for Sender<'_> {
    fn barrier(&mut self) -> Result<()> {
        self.worker.reply(Reply::Ready { flow: self.flow, so_far: self.so_far.clone() });
        let at = self.starts.recv().map_err(|_| failure!(PeerLost, "its job was ended"))?;
        std::thread::sleep(at.saturating_sub(monotonic()));
        Ok(())
    }

    fn live(&mut self, live: Live) {
        let news = match live {
            Live::Point(Point { time, gbps, .. }) => {
                self.points += 1;
                News::Rate { number: self.points, at: time.on_monotonic_clock(), gbps }
            }
            Live::Dip(NicDip { dip, .. }) => News::Dip { at: dip.started.on_monotonic_clock(), dip },
        };
        self.worker.reply(Reply::Live { flow: self.flow, news });
    }

    fn timed(&mut self, window: Range<Instant>) {
        let on_clock = |time: Instant| monotonic().saturating_sub(time.elapsed());
        self.so_far.window.get_or_insert_with(|| on_clock(window.start)..on_clock(window.end));
    }

    fn measured(&mut self, result: &RunResult) {
        self.so_far.reading = digest::reading(result);
        self.so_far.emulated = result.local.emulated.clone();
    }
}
