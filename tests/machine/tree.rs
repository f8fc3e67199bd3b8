//! Builds a sysfs tree in a lab.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::support::Lab;

pub const AMD: (&str, &str) = ("0x120000", "0x1002");
pub const NVIDIA: (&str, &str) = ("0x030200", "0x10de");
const BRIDGE: (&str, &str) = ("0x060400", "0x1000");
const ADAPTER: (&str, &str) = ("0x020700", "0x15b3");
/// Where the PCIe capability's device control and the ACS control lie in these functions.
pub const DEVICE_CONTROL: usize = 0x68;
pub const ACS_CONTROL: usize = 0x106;

pub struct Tree(pub Lab);

impl Tree {
    pub fn new() -> Self {
        let tree = Self(Lab::new());
        fs::create_dir_all(tree.path("class/iommu")).unwrap();
        tree
    }

    /// A switch on each of two NUMA nodes, with an MI300-like card behind bridges of its own, and a NIC named `model_N`.
    pub fn healthy() -> Self {
        let tree = Self::new();
        for (node, bus) in [(0, 1), (1, 8)] {
            let switch = format!("{bus}0:01.0/{bus}1:00.0");
            tree.function(&format!("{switch}/{bus}2:00.0/{bus}3:00.0/{bus}4:00.0/{bus}5:00.0"), node, AMD);
            tree.nic(&format!("{switch}/{bus}2:01.0/{bus}6:00.0"), node, &format!("model_{node}"), 400);
        }
        tree
    }

    pub fn path(&self, path: &str) -> PathBuf {
        self.0.path("sys").join(path)
    }

    pub fn write(&self, path: &str, text: &str) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, format!("{text}\n")).unwrap();
    }

    pub fn link(&self, path: &str, target: &Path) {
        let path = self.path(path);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        symlink(target, path).unwrap();
    }

    /// A file of the function at `address`, whose domain may be left out.
    pub fn file(address: &str, name: &str) -> String {
        format!("bus/pci/devices/{}/{name}", whole(address))
    }

    pub fn set(&self, address: &str, name: &str, text: &str) {
        self.write(&Self::file(address, name), text);
    }

    pub fn poke(&self, address: &str, at: usize, word: u16) {
        let path = self.path(&Self::file(address, "config"));
        let mut bytes = fs::read(&path).unwrap();
        bytes[at..at + 2].copy_from_slice(&word.to_le_bytes());
        fs::write(path, bytes).unwrap();
    }

    /// The last of `route`, a list of addresses from the root down, with the bridges that it takes.
    pub fn function(&self, route: &str, node: i32, kind: (&str, &str)) -> PathBuf {
        let addresses: Vec<String> = route.split('/').map(whole).collect();
        let mut folder = self.path(&format!("devices/pci{}", addresses[0].rsplit_once(':').unwrap().0));
        for (depth, address) in addresses.iter().enumerate() {
            folder.push(address);
            if folder.exists() {
                continue;
            }
            fs::create_dir_all(&folder).unwrap();
            self.link(&format!("bus/pci/devices/{address}"), &folder);
            let (class, vendor) = if depth + 1 == addresses.len() { kind } else { BRIDGE };
            let links = ["current", "max"].map(|which| {
                [(format!("{which}_link_speed"), "32.0 GT/s PCIe"), (format!("{which}_link_width"), "16")]
            });
            links.iter().flatten().for_each(|(name, text)| self.set(address, name, text));
            let bar = "0x0000010000000000 0x0000013fffffffff 0x14220c";
            let files = [
                ("class", class),
                ("vendor", vendor),
                ("device", "0x1021"),
                ("numa_node", &node.to_string()),
                ("resource", bar),
            ];
            files.iter().for_each(|(name, text)| self.set(address, name, text));
            self.set(address, "iommu_group/type", "identity");
            self.set(address, "aer_dev_correctable", "RxErr 0\nTOTAL_ERR_COR 0");
            fs::write(folder.join("config"), [0; 4096]).unwrap();
            // Source validation is on, as the kernel leaves it.
            for (at, word) in [(0x34, 0x60), (0x60, 0x10), (DEVICE_CONTROL, 0x5050), (0x100, 0x0d), (ACS_CONTROL, 0x01)]
            {
                self.poke(address, at, word);
            }
        }
        folder
    }

    pub fn nic(&self, route: &str, node: i32, name: &str, gbps: u32) {
        let function = self.function(route, node, ADAPTER);
        let folder = function.join("infiniband").join(name);
        fs::create_dir_all(&folder).unwrap();
        symlink(&function, folder.join("device")).unwrap();
        self.link(&format!("class/infiniband/{name}"), &folder);
        let rate = format!("{gbps} Gb/sec (4X NDR)");
        for (file, text) in
            [("state", "4: ACTIVE"), ("link_layer", "InfiniBand"), ("rate", &rate), ("counters/symbol_error", "0")]
        {
            self.port(name, file, text);
        }
    }

    pub fn port(&self, nic: &str, file: &str, text: &str) {
        self.write(&format!("class/infiniband/{nic}/ports/1/{file}"), text);
    }

    /// Makes a port RoCE, with a hole in its table and then this address on this interface.
    pub fn roce(&self, nic: &str, interface: &str, ip: &str) {
        self.port(nic, "link_layer", "Ethernet");
        self.port(nic, "gids/2", "0000:0000:0000:0000:0000:0000:0000:0000");
        for (index, gid) in [(1, "fe80::1".to_owned()), (3, format!("::ffff:{ip}"))] {
            self.port(nic, &format!("gids/{index}"), &gid);
            self.port(nic, &format!("gid_attrs/types/{index}"), "RoCE v2");
            self.port(nic, &format!("gid_attrs/ndevs/{index}"), interface);
        }
        self.write(&format!("class/net/{interface}/mtu"), "9000");
    }

    /// With no libibverbs device and no runtime.
    pub fn devices(&self, flags: &str) -> Value {
        self.0.run_without_nic(&format!("devices --mem host --format json {flags}")).exits(0).json()
    }

    /// Each pair as `GPU NIC DISTANCE`, without the usual domain.
    pub fn pairs(&self, flags: &str) -> Vec<String> {
        let show = |pair: &Value| words(pair, &["gpu", "nic", "distance"]);
        self.devices(flags)["pairs"].as_array().unwrap().iter().map(show).collect()
    }

    /// Each check as `STATUS ID SUBJECT`.
    pub fn checks(&self) -> Vec<String> {
        checks(&self.0.run_without_nic("doctor --mem host --format json"))
    }

    /// The warnings and failures that are not of the machine which the test runs on.
    pub fn findings(&self) -> Vec<String> {
        let is_finding = |check: &String| check.starts_with("warn") || check.starts_with("fail");
        self.checks()
            .into_iter()
            .filter(is_finding)
            .filter(|check| !check.contains("memlock") && !check.contains("nofile"))
            .collect()
    }
}

/// Each check as `STATUS ID SUBJECT`. All but those that are ok come with an action, and a failure sets the exit status.
pub fn checks(ran: &crate::support::Ran) -> Vec<String> {
    let checks = ran.json()["checks"].as_array().unwrap().clone();
    assert!(
        checks.iter().all(|check| check["evidence"] != "" && (check["status"] == "ok") == (check["action"] == "")),
        "{}",
        ran.stdout
    );
    assert_eq!(ran.code, Some(checks.iter().any(|check| check["status"] == "fail").into()));
    checks.iter().map(|check| words(check, &["status", "id", "subject"])).collect()
}

fn words(object: &Value, fields: &[&str]) -> String {
    fields.iter().map(|field| object[field].as_str().unwrap().trim_start_matches("0000:")).collect::<Vec<_>>().join(" ")
}

fn whole(address: &str) -> String {
    if address.matches(':').count() == 1 { format!("0000:{address}") } else { address.into() }
}
