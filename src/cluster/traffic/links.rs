//! The connections that a set of flows needs between its ranks.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::Result;

use super::Plan;
use super::pattern::FlowSet;
use crate::cluster::job::MAX_BUFFER_BYTES;
use crate::cluster::settings::{Settings, duration};
use crate::failure::fail;
use crate::plan::units::show_size;
use crate::plan::{Abilities, Layout, Length, Op, Role, Sweep, Test, Tuning};
use crate::session::mesh::Purpose;

/// Each takes a CPU. They are spread evenly over the flows.
const MOST_PROBES: usize = 8;
const MAX_QPS_OF_A_NIC: u64 = 16384;
const BARRIER_BYTES: u64 = 8;

pub struct Link {
    pub purpose: Purpose,
    /// The rank that posts, and its peer.
    pub ends: [usize; 2],
    /// The flow that it is, or whose path it probes.
    pub flow: Option<usize>,
}

pub struct Mesh<'a> {
    /// By rank.
    pub nics: Vec<usize>,
    /// The flows come first, in their order.
    pub links: Vec<Link>,
    /// By rank, the links that it has an end of.
    pub of_rank: Vec<Vec<usize>>,
    /// By flow, the most that it sends.
    pub paces: Vec<Option<f64>>,
    set: &'a FlowSet,
    plan: &'a Plan,
    settings: &'a Settings,
}

impl<'a> Mesh<'a> {
    pub fn new(set: &'a FlowSet, plan: &'a Plan, settings: &'a Settings) -> Result<Self> {
        let nics: Vec<usize> = set.groups.concat();
        let ranks: HashMap<usize, usize> = nics.iter().copied().zip(0..).collect();
        let ends = |flow: usize| {
            let [from, to] = [set.flows[flow].from, set.flows[flow].to].map(|nic| ranks[&nic]);
            if settings.op() == Op::Read { [to, from] } else { [from, to] }
        };
        let flows = 0..set.flows.len();
        let mut links: Vec<Link> =
            flows.clone().map(|flow| Link { purpose: Purpose::Flow, ends: ends(flow), flow: Some(flow) }).collect();
        let mut probing = HashSet::new();
        let probed = flows.step_by(set.flows.len().div_ceil(MOST_PROBES).max(1));
        let probed = probed.filter(|flow| plan.probe.is_some() && probing.insert(ends(*flow)[0]));
        links.extend(probed.map(|flow| Link { purpose: Purpose::Probe, ends: ends(flow), flow: Some(flow) }));
        for group in set.groups.iter().filter(|_| !set.exchanges.is_empty()) {
            for reach in (0..).map(|step| 1 << step).take_while(|reach| *reach < group.len()) {
                let ends = |place: usize| [place, (place + reach) % group.len()].map(|place| ranks[&group[place]]);
                links.extend((0..group.len()).map(|place| Link {
                    purpose: Purpose::Barrier,
                    ends: ends(place),
                    flow: None,
                }));
            }
        }
        let mut of_rank = vec![Vec::new(); nics.len()];
        links.iter().enumerate().for_each(|(place, link)| link.ends.iter().for_each(|rank| of_rank[*rank].push(place)));
        let mut sent: BTreeMap<usize, f64> = BTreeMap::new();
        set.flows.iter().for_each(|flow| *sent.entry(flow.from).or_default() += 1.0);
        let paces = set.flows.iter().map(|flow| Some(plan.rate_gbps? / sent[&flow.from])).collect();
        let mesh = Self { nics, links, of_rank, paces, set, plan, settings };
        mesh.of_rank.iter().try_for_each(|links| mesh.check(links)).map(|()| mesh)
    }

    /// Refuses what one rank could not hold.
    fn check(&self, links: &[usize]) -> Result<()> {
        let (mut qps, mut bytes) = (0, 0);
        for row in links.iter().map(|link| self.sweep(*link).only_row(&Abilities::default())) {
            row.check()?;
            qps += u64::from(row.qps);
            bytes += Layout::new(&row, Role::Server).bytes;
        }
        if qps > MAX_QPS_OF_A_NIC {
            fail!(Usage, "a NIC would need {qps} queue pairs, and the limit is {MAX_QPS_OF_A_NIC}; lower --qps");
        }
        if bytes > MAX_BUFFER_BYTES {
            let (bytes, most) = (show_size(bytes), show_size(MAX_BUFFER_BYTES));
            fail!(Usage, "a NIC would need {bytes} of buffers, and the limit is {most}; lower --size, --span or --qps");
        }
        Ok(())
    }

    /// Those of a rank's links that are flows.
    pub fn flows_of(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.of_rank[rank].iter().copied().take_while(|link| *link < self.set.flows.len())
    }

    /// Those among them that it posts to.
    pub fn posted_by(&self, rank: usize) -> impl Iterator<Item = usize> {
        self.flows_of(rank).filter(move |flow| self.links[*flow].ends[0] == rank)
    }

    pub fn sweep(&self, link: usize) -> Sweep {
        let length = Length::Time(duration(self.settings.seconds));
        let Link { purpose, flow, .. } = self.links[link];
        let Some(flow) = flow else {
            let tuning = Tuning { depth: Some(4), batch: Some(1), signal_every: Some(1), ..Tuning::default() };
            return Sweep { qps: Some(1), tuning, ..Sweep::single(Op::Send, Test::Bw, BARRIER_BYTES, length) };
        };
        Sweep {
            sizes: Some(vec![self.set.size(flow, self.settings)]),
            qps: self.settings.qps.or(self.plan.pattern.is_dense().then_some(1)),
            bidir: false,
            rate_gbps: self.paces[flow],
            probe: self.plan.probe.filter(|_| purpose == Purpose::Probe),
            ..self.settings.bandwidth_sweep(length)
        }
    }
}
