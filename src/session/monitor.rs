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

fn snapshot(endpoint: &Endpoint) -> Snapshot {
    let port = endpoint.nic().zip(endpoint.end.port);
    port.map(|(nic, port)| Snapshot::read(&endpoint.probe.machine.sysfs, nic, port)).unwrap_or_default()
}

impl PortMonitor {
    pub fn start(endpoint: &Endpoint) -> Self {
        Self { at_start: snapshot(endpoint), events: Vec::new() }
    }

    /// What has happened since the start. Never called inside a timed part.
    pub fn diagnostics(&mut self, endpoint: &Endpoint, with_faults: bool) -> Diagnostics {
        let Some(nic) = &endpoint.end.nic else { return Diagnostics::default() };
        if let Some(Ok(device)) = endpoint.probe.device(nic) {
            self.events.extend(device.events());
            self.events.truncate(MAX_EVENTS);
        }
        let faults = with_faults.then(|| checks::faults_on_path(&endpoint.probe.machine, nic, endpoint.gpu.as_deref()));
        Diagnostics {
            counters: snapshot(endpoint).since(&self.at_start),
            events: self.events.clone(),
            faults: faults.unwrap_or_default(),
        }
    }
}
