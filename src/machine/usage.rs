//! Which GPUs and NICs a job is using, learned without a context on any GPU.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use backends::Kind;

use super::nic::Nic;
use super::port::Port;
use super::sysfs::{Folder, Sysfs};
use super::{Gpu, Machine};
use crate::plan::units::{gbps, parse_pci};
use crate::process::{NOT_INSTALLED, run_tool};

/// Monitoring daemons hold a few MiB, and the smallest context more than this.
const LEAST_USE_BYTES: u64 = 128 << 20;
/// Traffic under this share of a port's rate cannot move a figure past any limit.
const LEAST_TRAFFIC_SHARE: f64 = 0.02;
const SHORTEST_WATCH: Duration = Duration::from_millis(50);
const NVIDIA_SMI_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct GpuState {
    /// `None` where the vendor's tool is there and will not say.
    pub is_in_use: Option<bool>,
    pub serial: Option<String>,
}

/// By PCI address. Without `nvidia-smi`, a GPU of NVIDIA's counts as idle.
pub fn of_gpus(machine: &Machine) -> HashMap<String, GpuState> {
    let has = |kind| machine.gpus.iter().any(|gpu| gpu.kind == kind);
    let query = ["--query-gpu=pci.bus_id,memory.used,serial", "--format=csv,noheader,nounits"];
    let smi = has(Kind::Cuda).then(|| run_tool("nvidia-smi", &query, NVIDIA_SMI_TIMEOUT));
    let mlus_are_open = has(Kind::Mlu) && others_hold("/dev/cambricon_dev");
    let state = |gpu: &Gpu| match gpu.kind {
        Kind::Cuda => match &smi {
            Some(Ok(smi)) => by_nvidia_smi(&smi.output, &gpu.pci).unwrap_or_default(),
            Some(Err(why)) if !why.ends_with(NOT_INSTALLED) => GpuState::default(),
            _ => GpuState { is_in_use: Some(false), serial: None },
        },
        kind => GpuState {
            is_in_use: Some(match kind {
                Kind::Mlu => mlus_are_open,
                _ => kfd_bytes(&machine.sysfs, &gpu.pci) >= LEAST_USE_BYTES,
            }),
            serial: gpu.function.as_ref().and_then(|function| function.serial()),
        },
    };
    machine.gpus.iter().map(|gpu| (gpu.pci.clone(), state(gpu))).collect()
}

/// A line is as in `00000000:1A:00.0, 529, 1652923061234`, with MiB. What it cannot tell stands in brackets.
fn by_nvidia_smi(output: &str, pci: &str) -> Option<GpuState> {
    output.lines().find_map(|line| {
        let [address, used, serial] = Vec::from_iter(line.split(',').map(str::trim)).try_into().ok()?;
        (parse_pci(address).ok()? == pci).then(|| GpuState {
            is_in_use: used.parse().ok().map(|mebibytes: u64| mebibytes >= LEAST_USE_BYTES >> 20),
            serial: Some(serial.to_owned()).filter(|serial| !serial.starts_with('[')),
        })
    })
}

/// What all processes hold on a card of AMD's or Hygon's, in any of its partitions.
fn kfd_bytes(sysfs: &Sysfs, pci: &str) -> u64 {
    let kfd = sysfs.root.join("class/kfd/kfd");
    let id_on_the_card = |node: Folder| {
        let properties = node.text("properties")?;
        let property = |name| properties.lines().find_map(|line| line.strip_prefix(name)?.trim().parse::<u32>().ok());
        let (domain, location) = (property("domain ").unwrap_or(0), property("location_id ")?);
        let card = format!("{domain:04x}:{:02x}:{:02x}.", location >> 8 & 0xff, location >> 3 & 0x1f);
        node.number("gpu_id").filter(|_| pci.starts_with(&card))
    };
    let held = |id: u64| kfd.join("proc").children().filter_map(move |process| process.number(&format!("vram_{id}")));
    kfd.join("topology/nodes").children().filter_map(id_on_the_card).flat_map(held).fold(0, u64::saturating_add)
}

/// Whether another process that this user may look at has a device file open whose path starts so.
fn others_hold(prefix: &str) -> bool {
    let is_another = |process: &Folder| process.name().parse().is_ok_and(|pid: u32| pid != std::process::id());
    let mut files =
        Folder("/proc".into()).children().filter(is_another).flat_map(|process| process.join("fd").children());
    files.any(|file| file.0.read_link().is_ok_and(|target| target.to_string_lossy().starts_with(prefix)))
}

/// What each port had sent and received at one time.
pub struct TrafficWatch {
    since: Instant,
    bytes: HashMap<(String, u8), u64>,
}

impl TrafficWatch {
    pub fn start(machine: &Machine) -> Self {
        let read = |(nic, port): (&Nic, &Port)| Some(((nic.name.clone(), port.number), bytes_moved(nic, port)?));
        Self { bytes: machine.ports().filter_map(read).collect(), since: Instant::now() }
    }

    pub fn has_seen_traffic(&self, nic: &Nic, port: &Port) -> bool {
        let Some(before) = self.bytes.get(&(nic.name.clone(), port.number)) else { return false };
        std::thread::sleep(SHORTEST_WATCH.saturating_sub(self.since.elapsed()));
        let moved = bytes_moved(nic, port).map_or(0, |now| now.saturating_sub(*before));
        port.rate_gbps
            .is_some_and(|rate| gbps(moved as f64, self.since.elapsed().as_secs_f64()) > LEAST_TRAFFIC_SHARE * rate)
    }
}

/// InfiniBand's counters are in words of four bytes. Drivers without them count bytes.
fn bytes_moved(nic: &Nic, port: &Port) -> Option<u64> {
    let folder = nic.port_folder(port.number);
    let sum = |[sent, received]: [&str; 2]| Some(folder.number(sent)?.saturating_add(folder.number(received)?));
    let words = sum(["counters/port_xmit_data", "counters/port_rcv_data"]);
    words.map(|words| words.saturating_mul(4)).or_else(|| sum(["hw_counters/tx_bytes", "hw_counters/rx_bytes"]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_gpu_is_in_use_once_it_holds_a_context() {
        let output = "00000000:1A:00.0, 4, 1650001\n00000001:1A:00.0, 529, [N/A]\n00000000:2A:00.0, [N/A], [N/A]\n";
        let state = |is_in_use, serial: Option<&str>| Some(GpuState { is_in_use, serial: serial.map(String::from) });
        assert_eq!(
            ["0000:1a:00.0", "0001:1a:00.0", "0000:2a:00.0", "0000:3a:00.0"].map(|pci| by_nvidia_smi(output, pci)),
            [state(Some(false), Some("1650001")), state(Some(true), None), state(None, None), None]
        );
    }

    #[test]
    fn kfd_tells_what_each_card_holds_in_all_its_partitions() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("topology/nodes/2/properties", "simd_count 1216\nlocation_id 17152\ndomain 0"),
            ("topology/nodes/2/gpu_id", "71"),
            ("topology/nodes/3/properties", "location_id 17153\ndomain 0"),
            ("topology/nodes/3/gpu_id", "72"),
            ("proc/900/vram_71", "5"),
            ("proc/901/vram_72", "7"),
            ("proc/901/vram_73", "100"),
        ] {
            let path = root.path().join("class/kfd/kfd").join(file);
            std::fs::create_dir_all(path.parent().unwrap()).and_then(|()| std::fs::write(path, text)).unwrap();
        }
        let sysfs = Sysfs { root: Folder(root.path().into()) };
        assert_eq!(["0000:43:00.0", "0000:53:00.0"].map(|pci| kfd_bytes(&sysfs, pci)), [12, 0]);
    }
}
