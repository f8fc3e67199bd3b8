//! Whether the vendors' runtimes see the GPUs, and the only proof of GPU RDMA: registering their memory and moving data.

use std::time::Duration;

use super::Health::{Fail, Unknown, Warn};
use super::stock::Stock;
use super::{Check, Scope, found, ok};
use crate::failure::{Code, Failure};
use crate::machine::Gpu;
use crate::peer::{Surroundings, loopback};
use crate::plan::{Accelerator, Memory, NicChoice, Op, Placement, Plan, Register};

/// A path that ACS blocks may hang, not fail.
const TIMEOUT: Duration = Duration::from_secs(3);

pub fn runtimes(scope: &Scope, stock: &Stock) -> Vec<Check> {
    let mut checks = Vec::new();
    for (kind, runtime) in &stock.runtimes {
        let gpus: Vec<&&Gpu> = scope.gpus.iter().filter(|gpu| gpu.kind == *kind).collect();
        // A GPU that nobody means to use may well have no runtime.
        let severity = match stock.wanted {
            Some(_) => Fail,
            None if scope.machine.sysfs.is_live() => Warn,
            None => Unknown,
        };
        match runtime {
            Err(_) if gpus.is_empty() && stock.wanted.is_none() => {}
            Err(error) => {
                let finding = found(
                    severity,
                    error.to_string(),
                    format!("mend that, and run `rdma-gpu-bench devices --mem {kind}`"),
                );
                checks.push(Check { accelerator_only: true, ..finding.about("runtime", "host") });
            }
            Ok(_) => checks.extend(gpus.iter().map(|gpu| {
                let finding = match stock.card(gpu) {
                    Some(card) => ok(format!("it is {kind}:{}", card.index)),
                    None => found(
                        severity.min(Warn),
                        "it is on the bus and its runtime does not list it",
                        "check the variables that hide devices, its device node's permissions, and the kernel's log",
                    ),
                };
                finding.about("runtime", &gpu.pci).for_gpu(gpu, scope)
            })),
        }
    }
    checks
}

pub fn routes(scope: &Scope, stock: &Stock, surroundings: &Surroundings) -> Vec<Check> {
    let of_gpu = |gpu: &&Gpu| {
        let nic = scope.pairs.iter().find(|pair| pair.0.pci == gpu.pci).map(|pair| &pair.1.name);
        let finding = match (stock.card(gpu), nic.filter(|nic| stock.device(nic).is_some_and(Result::is_ok))) {
            (None, _) => found(
                Unknown,
                "no runtime that was started lists it",
                format!("get `rdma-gpu-bench devices --mem {}` to list it", gpu.kind),
            ),
            (_, None) => found(Unknown, "it has no NIC that libibverbs can use", "see the `verbs` and `port` checks"),
            (Some(card), Some(nic)) => {
                let memory = Memory { kind: gpu.kind, accelerator: Some(Accelerator::Index(card.index)) };
                judge(
                    nic,
                    [Register::Dmabuf, Register::Peermem]
                        .map(|route| (route, attempt(&memory, nic, route, surroundings))),
                )
            }
        };
        finding.about("registration", &gpu.pci).for_gpu(gpu, scope)
    };
    scope.gpus.iter().map(of_gpu).collect()
}

/// Writes from the GPU's memory and reads into it, through one NIC.
fn attempt(memory: &Memory, nic: &str, route: Register, surroundings: &Surroundings) -> Option<Failure> {
    let nic = Some(NicChoice { name: nic.into(), port: None });
    let host = Placement { nic: nic.clone(), memory: Some(Memory::any(backends::Kind::Host)), ..Placement::default() };
    let mut plan = Plan::brief(
        Placement { nic, memory: Some(memory.clone()), register: Some(route), ..Placement::default() },
        host,
    );
    (plan.ops, plan.fabric.timeout) = (vec![Op::Write, Op::Read], TIMEOUT);
    loopback::run(&plan, surroundings, &mut ()).error
}

fn judge(nic: &str, outcomes: [(Register, Option<Failure>); 2]) -> super::Finding {
    let say = |(route, failure): &(Register, Option<Failure>)| {
        failure
            .as_ref()
            .map_or(format!("{route} moves checked data through {nic}"), |failure| format!("{route}: {failure}"))
    };
    let evidence = outcomes.iter().map(say).collect::<Vec<_>>().join(". ");
    let any = |codes: &[Code]| {
        outcomes.iter().any(|(_, failure)| failure.as_ref().is_some_and(|failure| codes.contains(&failure.code)))
    };
    let works = outcomes.iter().find(|(_, failure)| failure.is_none());
    match works {
        _ if any(&[Code::Mismatch]) => {
            found(Fail, evidence, "do not use this GPU with this NIC; see the `acs` and `iommu` checks")
        }
        Some((route, _)) if any(&[Code::Completion, Code::Timeout]) => {
            found(Warn, evidence, format!("use --register {route}"))
        }
        Some(_) => ok(evidence),
        None if any(&[Code::Completion, Code::Timeout]) => found(Fail, evidence, "see the `acs` and `iommu` checks"),
        None if any(&[Code::Registration]) => {
            found(Fail, evidence, "mend either route as its answer says; one is enough")
        }
        None => found(Unknown, evidence, "mend that first"),
    }
}
