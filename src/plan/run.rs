//! A whole run, as the client's flags describe it.

use std::time::Duration;

use anyhow::Result;
use backends::Kind;
use serde::{Deserialize, Serialize};

use super::{
    Connect, Length, Limits, Memory, NicChoice, Notify, Op, Register, RowPlan, Test, Transport, Tuning, Verify,
};
use crate::failure::fail;

const SWEEP: [u64; 7] = [8, 64, 512, 4 << 10, 64 << 10, 1 << 20, 8 << 20];
/// One queue pair takes one path through a fabric, and can miss line rate.
const BANDWIDTH_QPS: u32 = 4;

#[derive(Clone, Debug)]
pub struct Plan {
    pub local: Placement,
    pub peer: Placement,
    pub fabric: Fabric,
    pub ops: Vec<Op>,
    pub tests: Vec<Test>,
    pub sizes: Option<Vec<u64>>,
    pub length: Length,
    pub qps: Option<u32>,
    pub threads: u32,
    pub bidir: bool,
    pub notify: Option<Notify>,
    pub verify: Verify,
    pub tuning: Tuning,
    pub limits: Limits,
}

/// What concerns one end. What is left out is chosen there.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Placement {
    pub memory: Option<Memory>,
    pub pool: Option<String>,
    pub nic: Option<NicChoice>,
    pub gid_index: Option<u8>,
    pub pkey_index: Option<u16>,
    pub cpus: Vec<usize>,
    pub huge_pages: bool,
    pub register: Option<Register>,
    /// Two ways of registering a CUDA dma-buf that only perftest's flags ask for, each at its own end.
    #[serde(skip)]
    pub pcie_mapping: bool,
    #[serde(skip)]
    pub data_direct: bool,
}

/// What both ends must agree on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Fabric {
    pub transport: Transport,
    pub connect: Option<Connect>,
    pub mtu: Option<u32>,
    pub traffic_class: Option<u8>,
    pub service_level: Option<u8>,
    pub relaxed_ordering: bool,
    pub timeout: Duration,
}

#[derive(Clone, Copy, Debug)]
pub enum Step {
    Transfer(RowPlan),
    /// The cost of registering this many bytes, which the client measures alone.
    Register(u64),
}

impl Default for Fabric {
    fn default() -> Self {
        Self {
            transport: Transport::Verbs,
            connect: None,
            mtu: None,
            traffic_class: None,
            service_level: None,
            relaxed_ordering: true,
            timeout: Duration::from_secs(10),
        }
    }
}

impl Fabric {
    pub const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];

    pub fn check(&self) -> Result<()> {
        if !(Duration::from_millis(100)..=Duration::from_secs(3600)).contains(&self.timeout) {
            fail!(Usage, "--timeout is out of range; give 100ms to 1h");
        }
        if self.mtu.is_some_and(|mtu| !Self::MTUS.contains(&mtu)) {
            fail!(Usage, "--mtu is one of 256, 512, 1024, 2048 and 4096");
        }
        if self.service_level.is_some_and(|level| level > 15) {
            fail!(Usage, "--sl is out of range; give 0 to 15");
        }
        Ok(())
    }
}

impl Placement {
    pub fn kind(&self) -> Kind {
        self.memory.as_ref().map_or(Kind::Host, |memory| memory.kind)
    }
}

impl Plan {
    /// One checked row of small writes between these ends.
    pub fn brief(local: Placement, peer: Placement) -> Self {
        Self {
            local,
            peer,
            fabric: Fabric::default(),
            ops: vec![Op::Write],
            tests: vec![Test::Bw],
            sizes: Some(vec![64 << 10]),
            length: Length::Count(4),
            qps: Some(1),
            threads: 1,
            bidir: false,
            notify: None,
            verify: Verify::End,
            tuning: Tuning::default(),
            limits: Limits::default(),
        }
    }

    /// Refuses what cannot be met, and flags that would have no effect.
    pub fn check(&self) -> Result<()> {
        self.fabric.check()?;
        let (bandwidth, latency) = (self.tests.contains(&Test::Bw), self.tests.contains(&Test::Lat));
        let for_bandwidth = [
            ("--min-gbps", self.limits.min_gbps.is_some()),
            ("--min-interval-gbps", self.limits.min_interval_gbps.is_some()),
            ("--bidir", self.bidir),
            ("--threads", self.threads != 1),
            ("--batch", self.tuning.batch.is_some()),
            ("--signal-every", self.tuning.signal_every.is_some()),
        ];
        refuse_unless(bandwidth, &for_bandwidth, "covers no row; add bw to --test")?;
        let for_latency = [("--max-latency", self.limits.max_latency_us.is_some())];
        refuse_unless(latency, &for_latency, "covers no row; add lat to --test")?;
        let notify = [("--notify", self.notify.is_some())];
        refuse_unless(latency && self.ops.contains(&Op::Write), &notify, "concerns write latency, which is not run")?;
        let inline = [("--inline", self.tuning.inline.is_some_and(|bytes| bytes > 0))];
        refuse_unless(self.ops != [Op::Read], &inline, "cannot be met: a read is never inline")?;
        let intervals = [("--min-interval-gbps", self.limits.min_interval_gbps.is_some())];
        refuse_unless(self.verify != Verify::Every, &intervals, "covers no row: --verify every has no intervals")?;
        refuse_unless(
            self.verify != Verify::Every,
            &for_latency,
            "cannot be judged with --verify every, whose samples are cold",
        )?;
        self.check_transport()?;
        if let Some(peer) = &self.peer.memory {
            self.check_memory(peer.kind)?;
        }
        self.steps(Kind::Host, 0).iter().try_for_each(|step| match step {
            Step::Transfer(row) => row.check(),
            Step::Register(_) => Ok(()),
        })
    }

    fn check_transport(&self) -> Result<()> {
        let either = |given: fn(&Placement) -> bool| given(&self.local) || given(&self.peer);
        let for_direct = [
            ("--mtu", self.fabric.mtu.is_some()),
            ("--sl", self.fabric.service_level.is_some()),
            ("--pkey-index", either(|end| end.pkey_index.is_some())),
        ];
        let for_verbs = [
            ("--test reg", self.tests.contains(&Test::Reg)),
            ("--nic", either(|end| end.nic.is_some())),
            ("--gid-index", either(|end| end.gid_index.is_some())),
            ("--register", either(|end| end.register.is_some_and(|route| route != Register::Auto))),
            ("--connect", self.fabric.connect.is_some()),
            ("--tclass", self.fabric.traffic_class.is_some()),
            ("--no-relaxed-ordering", !self.fabric.relaxed_ordering),
            ("--notify", self.notify.is_some()),
            ("--batch", self.tuning.batch.is_some()),
            ("--signal-every", self.tuning.signal_every.is_some()),
            ("--inline", self.tuning.inline.is_some()),
        ];
        let verbs = self.fabric.transport == Transport::Verbs;
        refuse_unless(verbs, &[&for_verbs[..], &for_direct].concat(), "has no meaning with --transport tcp")?;
        refuse_unless(self.fabric.connect != Some(Connect::Cm), &for_direct, "is rdma_cm's to choose; leave it out")
    }

    /// What depends on the peer's kind of memory, which may be the server's to say.
    pub fn check_memory(&self, peer: Kind) -> Result<()> {
        let (local_host, peer_host) = (self.local.kind() == Kind::Host, peer == Kind::Host);
        let poll = [("--notify poll", self.notify == Some(Notify::Poll))];
        refuse_unless(local_host && peer_host, &poll, "would have the CPU read device memory; use --notify immediate")?;
        let peer_sends = self.bidir || self.tests.contains(&Test::Lat);
        let inline = [("--inline", self.tuning.inline.is_some_and(|bytes| bytes > 0))];
        let from_host = local_host && (peer_host || !peer_sends);
        refuse_unless(from_host, &inline, "would have the CPU read device memory; leave it out")?;
        let forced = |end: &Placement| end.register.is_some_and(|route| route != Register::Auto);
        let reason = "concerns device memory, and this is host memory; add --mem";
        refuse_unless(!(local_host && peer_host), &[("--register", forced(&self.local))], reason)?;
        let peers_own = forced(&self.peer) && self.peer.register != self.local.register;
        refuse_unless(!peer_host, &[("--peer-register", peers_own)], reason)
    }

    /// The rows in their order.
    pub fn steps(&self, peer: Kind, seed: u64) -> Vec<Step> {
        let mut steps = Vec::new();
        // Registering comes last, when the server is no longer needed.
        for test in [Test::Bw, Test::Lat, Test::Reg].into_iter().filter(|test| self.tests.contains(test)) {
            let sizes = match (&self.sizes, test) {
                (Some(sizes), _) => &sizes[..],
                (None, Test::Bw) if self.limits.any() => &SWEEP[SWEEP.len() - 1..],
                (None, Test::Lat) if self.limits.any() => &SWEEP[..1],
                (None, _) => &SWEEP[..],
            };
            if test == Test::Reg {
                steps.extend(sizes.iter().map(|&size| Step::Register(size)));
                continue;
            }
            for (&op, &size) in self.ops.iter().flat_map(|op| sizes.iter().map(move |size| (op, size))) {
                // Memory that is used again must not hold the pattern that the next row expects.
                let seed = seed.wrapping_add(2 * steps.len() as u64);
                steps.push(Step::Transfer(self.row(op, test, size, peer, seed)));
            }
        }
        steps
    }

    fn row(&self, op: Op, test: Test, size: u64, peer: Kind, seed: u64) -> RowPlan {
        let bandwidth = test == Test::Bw;
        let pollable = self.fabric.transport == Transport::Verbs && [self.local.kind(), peer] == [Kind::Host; 2];
        let notify = self.notify.unwrap_or(if pollable { Notify::Poll } else { Notify::Immediate });
        RowPlan {
            op,
            test,
            size,
            length: self.length,
            qps: self.qps.unwrap_or(if bandwidth {
                BANDWIDTH_QPS.checked_next_multiple_of(self.threads).unwrap_or(1)
            } else {
                1
            }),
            threads: if bandwidth { self.threads } else { 1 },
            bidir: self.bidir && bandwidth,
            notify: (op == Op::Write && !bandwidth).then_some(notify),
            verify: self.verify,
            tuning: self.tuning,
            seed,
        }
    }
}

fn refuse_unless(allowed: bool, flags: &[(&str, bool)], reason: &str) -> Result<()> {
    match flags.iter().find(|(_, given)| *given && !allowed) {
        Some((flag, _)) => fail!(Usage, "{flag} {reason}"),
        None => Ok(()),
    }
}
