//! A port's physical layer: its module, its FEC and its flow control. What cannot be read comes with the reason.

pub mod dcb;
mod ethtool;
pub mod mlxlink;
pub mod module;
pub mod netlink;

use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};

use super::netdev;
use super::port::Port;
use super::sysfs::Sysfs;
use dcb::FlowControl;
use module::Module;

/// mlxlink takes about a second for each NIC.
pub const TIMEOUT: Duration = Duration::from_secs(15);
/// RS(544,514) copes with 2.4e-4, and a link that needs a twentieth of that has no margin left for heat and age.
pub const WORST_RAW_BER: f64 = 1e-5;
/// Long enough for 10^11 bits at 400 Gb/s.
const FEC_SAMPLE: Duration = Duration::from_millis(250);
const NVIDIA_NETWORKING: u64 = 0x15b3;

/// A port, by the names that the two ways of asking know it by.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PhysicalPort {
    pub nic: String,
    /// On Ethernet.
    pub interface: Option<String>,
}

/// Totals since the counters were last cleared.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct FecCounts {
    pub corrected_bits: Option<u64>,
    pub uncorrected_blocks: Option<u64>,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Fec {
    pub mode: Option<String>,
    pub counts: FecCounts,
    /// Before correction.
    pub raw_ber: Option<f64>,
    /// What the NIC's firmware says is wrong with the link.
    pub complaint: Option<String>,
}

#[derive(Clone, Debug)]
pub struct PhysicalLayer {
    pub module: Result<Module, String>,
    pub fec: Result<Fec, String>,
    pub flow_control: Result<FlowControl, String>,
}

impl PhysicalPort {
    pub fn of(nic: &str, port: &Port) -> Self {
        Self { nic: nic.into(), interface: port.interface.clone().filter(|_| !port.is_infiniband()) }
    }

    /// The interface with the cable. One of this machine's by the same name says nothing of a copied sysfs tree.
    fn cabled_interface(&self) -> Result<String, String> {
        let sysfs = Sysfs::new();
        match &self.interface {
            None => Err("it has no Ethernet interface".into()),
            Some(_) if !sysfs.is_live() => Err("SYSFS_PATH describes another machine".into()),
            Some(interface) => Ok(netdev::physical(&sysfs, interface)),
        }
    }

    fn by_mlxlink(&self) -> Result<mlxlink::Report, String> {
        match Sysfs::new().root.join("class/infiniband").join(&self.nic).number("device/vendor") {
            None | Some(NVIDIA_NETWORKING) => mlxlink::run(&self.nic),
            Some(_) => Err("mlxlink serves only NVIDIA's NICs".into()),
        }
    }

    pub fn fec_counts(&self) -> Option<FecCounts> {
        let by_kernel = self.cabled_interface().and_then(|interface| ethtool::fec(&interface));
        let counts = |fec: Result<Fec, String>| Some(fec.ok()?.counts).filter(|counts| *counts != FecCounts::default());
        counts(by_kernel).or_else(|| counts(self.by_mlxlink().and_then(|report| report.fec)))
    }

    /// The kernel is asked first, and mlxlink for what that does not give.
    pub fn read(&self, gbps: Option<f64>) -> PhysicalLayer {
        let interface = self.cabled_interface();
        let module = interface.clone().and_then(|interface| ethtool::module(&interface));
        let fec = interface.clone().and_then(|interface| sampled_fec(&interface, gbps));
        let flow_control = interface.and_then(|interface| dcb::read(&interface));
        if module.is_ok() && fec.is_ok() {
            return PhysicalLayer { module, fec, flow_control };
        }
        let report = self.by_mlxlink();
        PhysicalLayer {
            module: either(module, report.clone().and_then(|report| report.module)),
            fec: either(fec, report.and_then(|report| report.fec)),
            flow_control,
        }
    }
}

fn either<T>(first: Result<T, String>, second: Result<T, String>) -> Result<T, String> {
    first.or_else(|why| second.map_err(|also| format!("{why}, and {also}")))
}

/// The kernel gives only totals, so the rate takes two readings.
fn sampled_fec(interface: &str, gbps: Option<f64>) -> Result<Fec, String> {
    let (began, before) = (Instant::now(), ethtool::fec(interface)?);
    let Some((earlier, gbps)) = before.counts.corrected_bits.zip(gbps) else { return Ok(before) };
    std::thread::sleep(FEC_SAMPLE);
    let after = ethtool::fec(interface)?;
    let corrected = after.counts.corrected_bits.and_then(|now| now.checked_sub(earlier));
    // Drivers refresh their totals about once a second, so a shorter time may hold a whole second's errors.
    let bits = gbps * 1e9 * began.elapsed().as_secs_f64().max(1.0);
    Ok(Fec { raw_ber: corrected.filter(|corrected| *corrected > 0).map(|corrected| corrected as f64 / bits), ..after })
}
