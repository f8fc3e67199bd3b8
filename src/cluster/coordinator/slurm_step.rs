//! Agents that one Slurm step starts. One node that cannot be started makes srun end the step on all, so the step is
//! started again without it.

use std::collections::HashMap;
use std::time::Instant;

use anyhow::Result;

use crate::cluster::hosts::node;
use crate::cluster::launch::Launch;
use crate::cluster::launch::pipe::Pipe;
use crate::cluster::launch::slurm::{self, Heard, SrunStep};

pub enum StepEvent {
    /// A line from the host's agent.
    Line(String),
    Lost(String),
}

#[derive(Default)]
pub struct SlurmAgents {
    step: Option<SrunStep>,
    /// The hosts of the step, by their nodes' names.
    hosts: HashMap<String, usize>,
    events: Vec<(usize, StepEvent)>,
    /// Steps that were given up and told to end.
    abandoned: Vec<Pipe>,
}

impl SlurmAgents {
    pub fn start(&mut self, launch: &Launch, hosts: &[(usize, String)]) -> Result<()> {
        self.hosts.clear();
        if hosts.is_empty() {
            return Ok(());
        }
        let unavailable = slurm::unavailable(&hosts.iter().map(|(_, name)| name.as_str()).collect::<Vec<_>>());
        let mut names = Vec::new();
        for (host, name) in hosts {
            if let Some(state) = unavailable.get(node(name)) {
                self.events.push((*host, StepEvent::Lost(format!("Slurm says that it is {state}; try --launch ssh"))));
            } else {
                self.hosts.insert(node(name).to_owned(), *host);
                names.push(name.as_str());
            }
        }
        self.step = (!names.is_empty()).then(|| SrunStep::start(launch, &names)).transpose()?;
        Ok(())
    }

    pub fn pipe(&self) -> Option<&Pipe> {
        self.step.as_ref().map(|step| &step.pipe)
    }

    pub fn into_pipes(self) -> impl Iterator<Item = Pipe> {
        self.abandoned.into_iter().chain(self.step.map(|step| step.pipe))
    }

    /// When the agents' time to greet began. Until every task has begun, that is always now.
    pub fn greeting_due_since(&self) -> Option<Instant> {
        self.step.as_ref().map(|step| if step.is_launched() { step.last_progress } else { Instant::now() })
    }

    pub fn events(&mut self, launch: &Launch) -> Result<Vec<(usize, StepEvent)>> {
        if let Some(step) = &mut self.step {
            for (node, heard) in step.heard() {
                let event = match heard {
                    Heard::Line(line) => StepEvent::Line(line),
                    Heard::Ended(status) => StepEvent::Lost(format!("its agent ended with status {status}")),
                };
                self.events.extend(self.hosts.get(&node).map(|host| (*host, event)));
            }
            if step.is_launched() && step.pipe.is_closed() {
                let reason = step.last_words.after("srun ended");
                self.events.extend(self.hosts.drain().map(|(_, host)| (host, StepEvent::Lost(reason.clone()))));
            }
        }
        let has_failed = |step: &mut SrunStep| {
            !step.is_launched() && (step.pipe.is_closed() || step.last_progress.elapsed() > launch.greeting_timeout())
        };
        if let Some(step) = self.step.take_if(has_failed) {
            self.start_again(step, launch)?;
        }
        Ok(std::mem::take(&mut self.events))
    }

    fn start_again(&mut self, mut step: SrunStep, launch: &Launch) -> Result<()> {
        step.heard();
        let begun = step.begun();
        let reason = step.last_words.after("Slurm did not start its agent");
        let hosts = self.hosts.drain().map(|(node, host)| (host, node));
        let (mut alive, dead): (Vec<_>, Vec<_>) = hosts.partition(|(_, node)| begun.contains(node.as_str()));
        self.events.extend(dead.into_iter().map(|(host, _)| (host, StepEvent::Lost(reason.clone()))));
        step.pipe.close();
        self.abandoned.push(step.pipe);
        alive.sort_unstable();
        self.start(launch, &alive)
    }
}
