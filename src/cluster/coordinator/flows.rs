//! Where each flow of one job stands. It only keeps the books: the coordinator sends the orders and waits.

use std::collections::BTreeSet;

use crate::cluster::evidence::Failure;
use crate::cluster::job::Job;
use crate::cluster::protocol::{FlowId, FlowResult, Order, Reply};

pub struct Flows<'a> {
    job: &'a Job,
    /// The id of the job's first flow.
    first: FlowId,
    /// Those that are connecting or measuring, which the barrier waits for.
    busy: BTreeSet<usize>,
    /// Those at the barrier.
    ready: BTreeSet<usize>,
    so_far: Vec<FlowResult>,
    /// For each order, the host to send it to.
    pub orders: Vec<(usize, Order)>,
    /// The flows that are over, by their place in the job.
    pub finished: Vec<(usize, FlowResult)>,
}

impl<'a> Flows<'a> {
    pub fn new(job: &'a Job, first: FlowId) -> Self {
        let first_order = |index: usize| {
            let (from, to) = (&job.flows[index].from, &job.flows[index].to);
            let flow = first + index;
            match from.host == to.host {
                true => (from.host, Order::Connect { flow, plan: Box::new(job.plan(index)), peer: None }),
                false => {
                    (to.host, Order::Listen { flow, placement: to.placement.clone(), watches_counters: job.is_watched })
                }
            }
        };
        Self {
            job,
            first,
            busy: (0..job.flows.len()).collect(),
            ready: BTreeSet::new(),
            so_far: vec![FlowResult::default(); job.flows.len()],
            orders: (0..job.flows.len()).map(first_order).collect(),
            finished: Vec::new(),
        }
    }

    /// Its place in the job, unless it is over or of an earlier job.
    pub fn open(&self, flow: FlowId) -> Option<usize> {
        flow.checked_sub(self.first).filter(|index| self.busy.contains(index) || self.ready.contains(index))
    }

    pub fn hear(&mut self, reply: Reply) {
        let (Reply::Listening { flow, .. }
        | Reply::Ready { flow, .. }
        | Reply::Measured { flow, .. }
        | Reply::Broken { flow, .. }) = reply
        else {
            return;
        };
        let Some(index) = self.open(flow) else { return };
        match reply {
            Reply::Listening { address, .. } => {
                let order = Order::Connect { flow, plan: Box::new(self.job.plan(index)), peer: Some(address) };
                self.orders.push((self.job.flows[index].from.host, order));
            }
            Reply::Ready { so_far, .. } => {
                self.so_far[index] = so_far;
                self.busy.remove(&index);
                self.ready.insert(index);
            }
            Reply::Measured { result, .. } => self.finish(index, result),
            Reply::Broken { failure, .. } => self.give_up(index, failure),
            _ => {}
        }
    }

    fn finish(&mut self, index: usize, result: FlowResult) {
        self.busy.remove(&index);
        self.ready.remove(&index);
        self.finished.push((index, result));
    }

    /// The flow keeps the rows that it has.
    fn give_up(&mut self, index: usize, failure: Failure) {
        let mut result = std::mem::take(&mut self.so_far[index]);
        result.reading.error = Some(Box::new(failure));
        self.finish(index, result);
    }

    pub fn give_up_on_host(&mut self, host: usize, failure: &Failure) {
        let is_there =
            |index: &usize| self.job.flows[*index].from.host == host || self.job.flows[*index].to.host == host;
        for index in self.busy.union(&self.ready).copied().filter(is_there).collect::<Vec<_>>() {
            self.give_up(index, failure.clone());
        }
    }

    /// Asks the sending end of each flow for what it has so far.
    pub fn interrupt(&mut self) {
        let senders: BTreeSet<usize> = self.job.flows.iter().map(|flow| flow.from.host).collect();
        self.orders = senders.into_iter().map(|host| (host, Order::Interrupt)).collect();
    }

    /// Frees the barrier of the flows that it still waits for.
    pub fn give_up_on_the_busy(&mut self, failure: &Failure) {
        for index in self.busy.clone() {
            self.give_up(index, failure.clone());
        }
    }

    /// Once every flow that is left stands at the barrier, gives the hosts that must be told to start.
    pub fn pass_barrier(&mut self) -> Option<BTreeSet<usize>> {
        if !self.busy.is_empty() || self.ready.is_empty() {
            return None;
        }
        self.busy = std::mem::take(&mut self.ready);
        Some(self.busy.iter().map(|index| self.job.flows[*index].from.host).collect())
    }

    pub fn are_over(&self) -> bool {
        self.busy.is_empty() && self.ready.is_empty()
    }
}
