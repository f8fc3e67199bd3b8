//! perftest's programs, one for each operation and test.

use plan::{Op, Role, Test};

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

impl Program {
    pub fn all() -> impl Iterator<Item = Self> {
        [Op::Write, Op::Read, Op::Send, Op::FetchAdd]
            .into_iter()
            .flat_map(|op| [Test::Bw, Test::Lat].map(|test| Self { op, test }))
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
            Op::Read => Conventions {
                title: "RDMA_Read",
                verb: 4,
                long_run: false,
                pings_first: Role::Client,
                barrier_ends_latency: true,
            },
            Op::FetchAdd | Op::CompareSwap => Conventions {
                title: if self.op == Op::FetchAdd { "Atomic FETCH_AND_ADD" } else { "Atomic CMP_AND_SWAP" },
                verb: 5,
                ..Self { op: Op::Read, ..self }.conventions()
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
        format!("ib_{}_{}", if self.op.needs().is_atomic { "atomic" } else { self.op.into() }, self.test)
    }

    pub fn named(name: &str) -> Option<Self> {
        Self::all().find(|program| program.name() == name)
    }
}
