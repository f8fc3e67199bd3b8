//! What happens to an end's port during a run: its counters and its asynchronous events.

use super::endpoint::Endpoint;
use crate::checks;
use crate::machine::counters::Snapshot;
use crate::protocol::message::Diagnostics;

const MAX_EVENTS: usize = 64;

pub struct PortMonitor {
    at_start: Snapshot,
    events: Vec<String>,
}

pub fn snapshot(endpoint: &Endpoint) -> Snapshot {
    let port = endpoint.nic().zip(endpoint.end.port);
    port.map(|(nic, port)| Snapshot::read(&endpoint.probe.machine.sysfs, nic, port)).unwrap_or_default()
}

impl PortMonitor {
    pub fn start(endpoint: &Endpoint) -> Self {
        Self { at_start: snapshot(endpoint), events: Vec::new() }
    }

    /// The kernel drops a queue's events when it is destroyed, so this is called before each row's queues are.
    pub fn take_events(&mut self, endpoint: &Endpoint) {
        if let Some(Ok(device)) = endpoint.end.nic.as_ref().and_then(|nic| endpoint.probe.device(nic)) {
            self.events.extend(device.events());
            self.events.truncate(MAX_EVENTS);
        }
    }

    /// What has happened since the start. Never called inside a timed part.
    pub fn diagnostics(&mut self, endpoint: &Endpoint, with_faults: bool) -> Diagnostics {
        let Some(nic) = &endpoint.end.nic else { return Diagnostics::default() };
        self.take_events(endpoint);
        let faults = with_faults.then(|| checks::faults_on_path(&endpoint.probe.machine, nic, endpoint.gpu.as_deref()));
        Diagnostics {
            counters: snapshot(endpoint).since(&self.at_start),
            events: self.events.clone(),
            faults: faults.unwrap_or_default(),
        }
    }
}
