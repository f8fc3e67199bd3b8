//! The address at which others reach this host. Its name may not resolve, or may not be its own.

use std::fs;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket};

use anyhow::{Context, Result};

use crate::net::interface_addresses;

/// The same for two processes exactly if they share a loopback interface.
pub fn machine() -> Result<String> {
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").context("cannot read the kernel's boot_id")?;
    let network = fs::read_link("/proc/self/ns/net").unwrap_or_default();
    Ok(format!("{} {}", boot.trim(), network.display()))
}

/// On the network that the agent was started over, or else that of the default route.
pub fn for_peers(interface: Option<&str>) -> Result<IpAddr> {
    if let Some(name) = interface {
        return of_interface(|found| found == name)
            .with_context(|| format!("--interface {name} is not up here, or has no address"));
    }
    let launched_over = [towards_srun(), reached_by_ssh()].into_iter().flatten().find(is_for_others);
    launched_over
        .or_else(|| default_route().and_then(|name| of_interface(|found| found == name)))
        .or_else(|| of_interface(|name| name != "lo"))
        .context("no interface has an address that other hosts could reach; name one with --interface")
}

pub fn for_coordinator(interface: Option<&str>) -> Result<IpAddr> {
    towards_srun().filter(|_| interface.is_none()).map_or_else(|| for_peers(interface), Ok)
}

fn is_for_others(address: &IpAddr) -> bool {
    !address.is_loopback() && !matches!(address, IpAddr::V6(address) if address.is_unicast_link_local())
}

fn reached_by_ssh() -> Option<IpAddr> {
    own_end(&std::env::var("SSH_CONNECTION").ok()?)
}

/// A launcher that exports its environment, as srun does, brings along the login node's connection.
fn own_end(connection: &str) -> Option<IpAddr> {
    let address = connection.split(' ').nth(2)?.parse::<IpAddr>().ok()?.to_canonical();
    addresses(|_| true).find(|own| *own == address)
}

/// Connecting a datagram socket looks up the route, and sends nothing.
fn towards_srun() -> Option<IpAddr> {
    let srun: IpAddr = std::env::var("SLURM_LAUNCH_NODE_IPADDR").ok()?.parse().ok()?;
    let any = if srun.is_ipv4() { IpAddr::from(Ipv4Addr::UNSPECIFIED) } else { Ipv6Addr::UNSPECIFIED.into() };
    let socket = UdpSocket::bind((any, 0)).ok()?;
    socket.connect((srun, 9)).ok()?;
    Some(socket.local_addr().ok()?.ip())
}

fn default_route() -> Option<String> {
    fs::read_to_string("/proc/net/route").ok()?.lines().find_map(|line| {
        let mut fields = line.split_whitespace();
        let name = fields.next()?;
        (fields.next()? == "00000000").then(|| name.into())
    })
}

/// IPv4 first.
fn of_interface(is_wanted: impl Fn(&str) -> bool) -> Option<IpAddr> {
    addresses(is_wanted).min_by_key(IpAddr::is_ipv6)
}

fn addresses(is_wanted: impl Fn(&str) -> bool) -> impl Iterator<Item = IpAddr> {
    let wanted = interface_addresses().into_iter().filter(move |found| found.is_running && is_wanted(&found.interface));
    wanted.map(|found| found.ip).filter(|ip| ip.is_ipv4() || is_for_others(ip))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn another_hosts_ssh_connection_is_not_taken() {
        assert_eq!(own_end("203.0.113.1 50000 203.0.113.2 22"), None);
        assert_eq!(own_end("203.0.113.1 50000 127.0.0.1 22"), Some(Ipv4Addr::LOCALHOST.into()));
    }
}
