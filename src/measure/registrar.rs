//! Registering an arena's buffers with a NIC by each route, and what that costs.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use backends::{Buffer, Kind};
use nix::errno::Errno;

use super::arena::Arena;
use super::queues::Guard;
use super::row::{self, Figures, Row, Settings};
use super::samples::Samples;
use crate::failure::{fail, failure};
use crate::machine::sysfs::Sysfs;
use crate::plan::units::show_size;
use crate::plan::{Length, Register, Route};
use crate::verbs::{Domain, Registration, memlock_advice};

/// Large enough that its move to host memory stands out from other programs' traffic.
const DEVICE_PROBE_BYTES: u64 = 32 << 20;
const HOST_PROBE_BYTES: u64 = 4096;

pub struct Registrar {
    pub domain: Arc<Domain>,
    pub arena: Arena,
    /// The route that buffers take.
    pub route: Route,
}

/// The routes to try, in their order.
pub fn routes(kind: Kind, choice: Register) -> &'static [Route] {
    match (kind, choice) {
        (Kind::Host, _) => &[Route::Host],
        (_, Register::Dmabuf) => &[Route::Dmabuf],
        (_, Register::Peermem) => &[Route::Peermem],
        // An older amdgpu answers a dma-buf import by moving the buffer to host memory.
        (Kind::Rocm, Register::Auto) => &[Route::Peermem, Route::Dmabuf],
        (_, Register::Auto) => &[Route::Dmabuf, Route::Peermem],
    }
}

impl Registrar {
    /// Takes the first of `routes` that works. When none does, the error says what each answered.
    pub fn new(domain: &Arc<Domain>, arena: &Arena, routes: &[Route]) -> Result<Self> {
        let probe = arena.allocate(if arena.kind() == Kind::Host { HOST_PROBE_BYTES } else { DEVICE_PROBE_BYTES })?;
        let mut answers = Vec::new();
        for &route in routes {
            let registrar = Self { domain: domain.clone(), arena: arena.clone(), route };
            match registrar.probe(&probe) {
                Ok(()) => return Ok(registrar),
                Err(error) => answers.push(format!("{error:#}")),
            }
        }
        answers.extend(arena.accelerator().and_then(|device| device.rdma_obstacle.clone()));
        fail!(
            Registration,
            "cannot register {} memory with {}. {}",
            arena.label(),
            domain.device.name,
            answers.join(". ")
        )
    }

    fn probe(&self, buffer: &Arc<dyn Buffer>) -> Result<()> {
        let pci =
            self.arena.accelerator().and_then(|device| device.pci.clone()).filter(|_| self.route == Route::Dmabuf);
        let in_host = || Sysfs::new().pci(pci.as_deref()?).number("mem_info_gtt_used");
        let before = in_host();
        let _registration = self.attempt(buffer, 1, true)?;
        if in_host().zip(before).is_some_and(|(after, before)| after >= before + buffer.bytes() / 4 * 3) {
            fail!(
                Registration,
                "By dma-buf: the driver moved the buffer to host memory (mem_info_gtt_used rose), so this would not \
                 measure the GPU; use a kernel with CONFIG_PCI_P2PDMA and CONFIG_DMABUF_MOVE_NOTIFY, or peer memory"
            );
        }
        Ok(())
    }

    /// For messages of up to `message` bytes.
    pub fn register(&self, buffer: &Arc<dyn Buffer>, message: u64, relaxed_ordering: bool) -> Result<Registration> {
        self.attempt(buffer, message, relaxed_ordering).map_err(|error| {
            let (size, memory, nic) = (show_size(buffer.bytes()), self.arena.label(), &self.domain.device.name);
            let bar = if self.route == Route::Host {
                ""
            } else {
                ". A smaller buffer did register, so the BAR may be too small"
            };
            failure!(Registration, "cannot register {size} of {memory} memory with {nic}. {error:#}{bar}")
        })
    }

    fn attempt(&self, buffer: &Arc<dyn Buffer>, message: u64, relaxed_ordering: bool) -> Result<Registration> {
        let export = (self.route == Route::Dmabuf).then(|| buffer.export_dmabuf()).transpose();
        let export = export.map_err(|error| failure!(Registration, "By dma-buf: {error}"))?;
        Registration::new(&self.domain, buffer, export.as_ref(), message, relaxed_ordering).map_err(|error| {
            let way = match self.route {
                Route::Host => "The NIC answered",
                Route::Dmabuf => "By dma-buf",
                Route::Peermem => "By peer memory",
            };
            failure!(Registration, "{way}: {error}; {}", self.advice(&error))
        })
    }

    fn advice(&self, error: &io::Error) -> String {
        let unsupported = [Errno::EOPNOTSUPP, Errno::EPROTONOSUPPORT].map(|errno| Some(errno as i32));
        let module = match self.arena.kind() {
            Kind::Cuda => "nvidia-peermem",
            Kind::Mlu => "cambricon-peermem",
            _ => "AMD's amdgpu-dkms (on Hygon, hycu)",
        };
        memlock_advice(error).unwrap_or_else(|| match self.route {
            Route::Host => "ask for a smaller --size or --span, and see the kernel's log".into(),
            Route::Peermem => format!("load {module}, built against this machine's RDMA stack"),
            Route::Dmabuf if unsupported.contains(&error.raw_os_error()) => {
                "it takes Linux 5.12, rdma-core 34 and a NIC driver that imports dma-bufs".into()
            }
            Route::Dmabuf => "check that the kernel has CONFIG_PCI_P2PDMA, and see its log".into(),
        })
    }

    /// A `reg` row.
    pub fn measure(&self, size: u64, length: Length, relaxed_ordering: bool, guard: Guard) -> Result<Row> {
        let (buffer, clock) = (self.arena.allocate(size)?, guard.clock);
        // The first registration also faults the pages in.
        drop(self.register(&buffer, 1, relaxed_ordering)?);
        let (mut registering, mut deregistering, began) = (Samples::default(), Samples::default(), clock.now());
        let more = |samples: &Samples| match length {
            Length::Count(count) => samples.count() < count,
            Length::Time(time) => samples.count() == 0 || clock.now() - began < clock.ticks(time),
        };
        while more(&registering) {
            let start = clock.now();
            let registration = self.register(&buffer, 1, relaxed_ordering)?;
            let middle = clock.now();
            drop(registration);
            deregistering.record(clock.now().saturating_sub(middle));
            registering.record(middle.saturating_sub(start));
            guard.watch.check()?;
        }
        let microseconds = |samples: &Samples| samples.distribution(clock.seconds(1) * 1e6).expect("there is a sample");
        let figures = Figures::Reg(row::Registration {
            route: self.route,
            samples: registering.count(),
            register_us: microseconds(&registering),
            deregister_us: microseconds(&deregistering),
        });
        Ok(Row::new(None, size, figures, Settings { relaxed_ordering: Some(relaxed_ordering), ..Settings::default() }))
    }
}
