//! The parts of the protocol that the first release lacks. Each end announces those that it has in its hello.

use anyhow::Result;
use strum::VariantArray;

use crate::failure::fail;
use crate::plan::{Op, Plan, Post, QpType, Sweep, Test, TransportKind};

/// Its name in kebab case is what goes on the wire, and never changes.
#[derive(Clone, Copy, Debug, PartialEq, strum::Display, strum::EnumString, VariantArray)]
#[strum(serialize_all = "kebab-case")]
pub enum Capability {
    AckTimeout,
    MinDip,
    FlowLabel,
    Atomics,
    Uc,
    Ud,
    Srd,
    Events,
    PostDirect,
    Rate,
    Transfer,
    Probe,
}

/// What the other end said of itself.
#[derive(Clone, Debug)]
pub struct PeerInfo {
    /// The version of its release.
    pub release: String,
    capabilities: Vec<Capability>,
}

impl Capability {
    /// The names of all that this release has.
    pub fn announced() -> Vec<String> {
        Self::VARIANTS.iter().map(Self::to_string).collect()
    }

    /// As users ask for it.
    fn flag(self) -> &'static str {
        match self {
            Capability::AckTimeout => "--ack-timeout",
            Capability::FlowLabel => "--flow-label",
            Capability::MinDip => "--min-dip with --bidir",
            Capability::Atomics => "atomic operations (--op fetch-add and compare-swap)",
            Capability::Uc => "--qp-type uc",
            Capability::Ud => "--qp-type ud",
            Capability::Srd => "SRD, which EFA needs",
            Capability::Events => "--events",
            Capability::Rate => "--rate with --bidir",
            Capability::Transfer => "--test transfer",
            Capability::Probe => "--probe",
            Capability::PostDirect => "--post direct",
        }
    }

    fn needed_by(plan: &Plan) -> Vec<Self> {
        let of_op = |op: &Op| match op {
            Op::Write | Op::Read | Op::Send => None,
            Op::FetchAdd | Op::CompareSwap => Some(Capability::Atomics),
        };
        let of_qp_type = match plan.options.qp_type.unwrap_or_default() {
            QpType::Rc => None,
            QpType::Uc => Some(Capability::Uc),
            QpType::Ud => Some(Capability::Ud),
            QpType::Srd => Some(Capability::Srd),
        };
        let of_transport = match plan.options.transport {
            TransportKind::Verbs | TransportKind::Tcp => None,
        };
        let of_options = plan.options.ack_timeout.map(|_| Capability::AckTimeout);
        // The server has intervals of its own only where it sends too.
        let any = |holds: fn(&Sweep) -> bool| plan.sweeps.iter().any(holds);
        let of_sweeps = any(|sweep| sweep.bidir && sweep.min_dip.is_some());
        let ops = plan.sweeps.iter().flat_map(|sweep| &sweep.ops);
        ops.filter_map(of_op)
            .chain(of_transport)
            .chain(of_qp_type)
            .chain(any(|sweep| sweep.bidir && sweep.rate_gbps.is_some()).then_some(Capability::Rate))
            .chain(any(|sweep| sweep.tests.contains(&Test::Transfer)).then_some(Capability::Transfer))
            .chain(plan.probes().then_some(Capability::Probe))
            .chain(plan.options.events.then_some(Capability::Events))
            .chain((plan.options.post == Some(Post::Direct)).then_some(Capability::PostDirect))
            .chain(of_options)
            .chain(plan.options.flow_labels.first().map(|_| Capability::FlowLabel))
            .chain(of_sweeps.then_some(Capability::MinDip))
            .collect()
    }
}

impl PeerInfo {
    /// Names that this release does not know are those of a later one, and are left out.
    pub fn new(release: String, announced: &[String]) -> Self {
        Self { release, capabilities: announced.iter().filter_map(|name| name.parse().ok()).collect() }
    }

    /// Refuses a plan that asks this server for what it lacks.
    pub fn check(&self, plan: &Plan) -> Result<()> {
        if let Some(lacking) = Capability::needed_by(plan).into_iter().find(|it| !self.capabilities.contains(it)) {
            let release = &self.release;
            let flag = lacking.flag();
            let other_way = if lacking == Capability::Srd { "" } else { ", or leave that out" };
            fail!(Unsupported, "the server is version {release}, which has no {flag}; upgrade it{other_way}");
        }
        Ok(())
    }
}
