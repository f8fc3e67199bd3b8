//! perftest's flags and defaults as the product's plans.

use std::time::Duration;

use anyhow::Result;
use backends::Kind;

use super::flags::{Bare, Flags};
use crate::failure::fail;
use crate::plan::{
    Accelerator, Connect, Length, Memory, NicChoice, Notify, Op, PathOptions, Placement, Register, Role, RowPlan, Test,
    Tuning, Verify,
};

const LARGEST_OF_ALL: u32 = 23;
pub const DEFAULT_SECONDS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Program {
    pub op: Op,
    pub test: Test,
}

/// What perftest does differently for each operation, beyond what the operation needs.
pub struct Conventions {
    pub title: &'static str,
    /// Its number in the block of parameters. With immediate data it is one more.
    pub verb: u64,
    /// Its bandwidth test sends 5,000 messages by default, and not 1,000.
    pub long_run: bool,
    pub pings_first: Role,
    pub barrier_ends_latency: bool,
}

/// One run of a program, as its flags describe it.
pub struct Invocation {
    pub program: Program,
    pub flags: Flags,
    pub role: Role,
    pub placement: Placement,
    pub options: PathOptions,
    pub sizes: Vec<u64>,
    /// On each queue pair, unless the run is timed.
    pub iters: Option<u32>,
}

impl Program {
    pub fn all() -> impl Iterator<Item = Self> {
        [Op::Write, Op::Read, Op::Send].into_iter().flat_map(|op| [Test::Bw, Test::Lat].map(|test| Self { op, test }))
    }

    pub fn conventions(self) -> Conventions {
        match self.op {
            Op::Write => Conventions {
                title: "RDMA_Write",
                verb: 2,
                long_run: true,
                pings_first: Role::Server,
                barrier_ends_latency: false,
            },
            Op::Read | Op::FetchAdd | Op::CompareSwap => Conventions {
                title: "RDMA_Read",
                verb: 4,
                long_run: false,
                pings_first: Role::Client,
                barrier_ends_latency: true,
            },
            Op::Send => Conventions {
                title: "Send",
                verb: 0,
                long_run: false,
                pings_first: Role::Client,
                barrier_ends_latency: true,
            },
        }
    }

    pub fn name(self) -> String {
        format!("ib_{}_{}", self.op, self.test)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|program| program.name() == name)
    }
}

impl Invocation {
    pub fn new(program: Program, flags: Flags) -> Result<Self> {
        refuse_what_does_not_apply(program, &flags)?;
        let bandwidth = program.test == Test::Bw;
        let sizes = match flags.all {
            true => (1..=LARGEST_OF_ALL).map(|power| 1 << power).collect(),
            false => vec![flags.size.unwrap_or(if bandwidth { 65536 } else { 2 })],
        };
        let usual_iters = if bandwidth && program.conventions().long_run { 5000 } else { 1000 };
        let invocation = Self {
            program,
            role: if flags.host.is_some() { Role::Client } else { Role::Server },
            placement: placement(&flags),
            options: PathOptions {
                connect: flags.rdma_cm.then_some(Connect::Cm),
                mtu: flags.mtu,
                traffic_class: flags.tos.or(flags.tclass),
                service_level: flags.sl,
                relaxed_ordering: !flags.disable_pcie_relaxed,
                timeout: flags.timeout,
                ..PathOptions::default()
            },
            sizes,
            iters: (flags.duration.is_none() && !flags.run_infinitely).then_some(flags.iters.unwrap_or(usual_iters)),
            flags,
        };
        invocation.options.check()?;
        invocation.sizes.iter().try_for_each(|size| invocation.row(*size).check())?;
        if invocation.row(1).notify == Some(Notify::Poll) && invocation.placement.kind() != Kind::Host {
            fail!(
                Usage,
                "ib_write_lat has the CPU watch its buffer, which is device memory; add --write_with_imm on both ends"
            );
        }
        if invocation.flags.perform_warm_up && !invocation.warms_up() {
            crate::text::warn("--perform_warm_up has no effect on a test whose peer counts its messages");
        }
        Ok(invocation)
    }

    /// perftest counts the messages that it receives, so only one-sided traffic can be warmed up.
    pub fn warms_up(&self) -> bool {
        let row = self.row(1);
        self.flags.perform_warm_up && !row.receives(Role::Server) && !row.is_ping_pong()
    }

    pub fn duration(&self) -> Duration {
        Duration::from_secs(self.flags.duration.unwrap_or(DEFAULT_SECONDS).into())
    }

    pub fn largest(&self) -> u64 {
        self.sizes[self.sizes.len() - 1]
    }

    pub fn row(&self, size: u64) -> RowPlan {
        let Self { program: Program { op, test }, ref flags, .. } = *self;
        let bandwidth = test == Test::Bw;
        let batch = flags.post_list.unwrap_or(1);
        let depth =
            flags.tx_depth.unwrap_or(if bandwidth { 128 } else { 1 }).min(self.iters.unwrap_or(u32::MAX).max(batch));
        let usual_signal = match batch {
            2.. => batch,
            _ if size > 8192 => 1,
            _ => 100,
        };
        let signal_every = flags.cq_mod.unwrap_or(usual_signal).min(depth);
        let inline = flags.inline_size.or(bandwidth.then_some(0));
        let watched = (op.needs().takes_notify && !bandwidth).then_some(Notify::Poll);
        RowPlan {
            op,
            test,
            size,
            length: self
                .iters
                .map_or(Length::Time(self.duration()), |iters| Length::Count(u64::from(iters) * u64::from(flags.qp))),
            qps: flags.qp,
            threads: 1,
            bidir: flags.bidirectional,
            notify: flags.write_with_imm.then_some(Notify::Immediate).or(watched),
            verify: Verify::End,
            tuning: Tuning {
                depth: Some(depth),
                batch: Some(batch),
                signal_every: Some(signal_every),
                inline,
                span: None,
                receive_depth: None,
            },
            min_dip: None,
            rate: None,
            qp_type: crate::plan::QpType::Rc,
            seed: 0,
        }
    }
}

fn refuse_what_does_not_apply(Program { op, test }: Program, flags: &Flags) -> Result<()> {
    let latency = test == Test::Lat;
    let inlines = flags.inline_size.is_some_and(|bytes| bytes > 0);
    let one_way = "concerns bandwidth tests only";
    let refusals = [
        (
            !flags.connection.eq_ignore_ascii_case("RC"),
            "-c",
            "takes only RC here: UC, UD, XRC, DC and SRD are not supported",
        ),
        (latency && flags.bidirectional, "-b", one_way),
        (latency && flags.qp != 1, "-q", one_way),
        (latency && flags.post_list.is_some_and(|count| count != 1), "-l", one_way),
        (latency && flags.cq_mod.is_some_and(|count| count != 1), "-Q", one_way),
        (latency && flags.run_infinitely, "--run_infinitely", one_way),
        (latency && flags.limit_bw.or(flags.limit_msgrate).is_some(), "-w or -y", one_way),
        (
            flags.output.is_some_and(|bare| (bare == Bare::Latency) != latency),
            "--output",
            "names a figure that this test does not have",
        ),
        (flags.write_with_imm && !op.needs().takes_notify, "--write_with_imm", "concerns write tests only"),
        (inlines && !op.needs().may_inline, "-I", "cannot be met: a read is never inline"),
        (inlines && flags.on_device(), "-I", "would have the CPU read device memory"),
        (flags.all && flags.size.is_some(), "-s", "cannot be used with -a"),
        (
            flags.rdma_cm && (flags.mtu.is_some() || flags.sl.is_some() || flags.pkey_index.is_some()),
            "-m, -S or --pkey_index",
            "is rdma_cm's to choose under -R",
        ),
        (
            flags.use_cuda_dmabuf && flags.use_cuda.is_none() && flags.use_cuda_bus_id.is_none(),
            "--use_cuda_dmabuf",
            "needs --use_cuda",
        ),
        (flags.ib_port.is_some_and(|port| port != 1) && flags.device.is_none(), "-i", "needs -d"),
    ];
    match refusals.iter().find(|(holds, ..)| *holds) {
        Some((_, flag, reason)) => fail!(Usage, "{flag} {reason}"),
        None => Ok(()),
    }
}

fn placement(flags: &Flags) -> Placement {
    let by_index = [(Kind::Cuda, flags.use_cuda), (Kind::Rocm, flags.use_rocm), (Kind::Mlu, flags.use_mlu)];
    let by_index = by_index.into_iter().find_map(|(kind, index)| Some((kind, Accelerator::Index(index?))));
    let device = by_index.or(flags.use_cuda_bus_id.clone().map(|address| (Kind::Cuda, Accelerator::Pci(address))));
    Placement {
        memory: device.map(|(kind, accelerator)| Memory { kind, accelerator: Some(accelerator) }),
        nic: flags.device.clone().map(|name| NicChoice { name, port: flags.ib_port }),
        gid_index: flags.gid_index,
        pkey_index: flags.pkey_index,
        huge_pages: flags.use_hugepages,
        register: (flags.use_cuda_dmabuf || flags.use_rocm_dmabuf || flags.use_mlu_dmabuf).then_some(Register::Dmabuf),
        pcie_mapping: flags.use_cuda_pcie_mapping,
        data_direct: flags.use_data_direct,
        registers_as_told: true,
        ..Placement::default()
    }
}
