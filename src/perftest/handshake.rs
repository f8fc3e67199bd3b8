//! From two processes to two ends that agree: versions, page size, MTU and parameters.

use anyhow::{Context, Result};
use backends::Kind;
use serde::{Deserialize, Serialize};

use super::invocation::Invocation;
use super::parameters;
use super::printer::Printer;
use super::wire::{VERSION, Wire, bytes, malformed};
use crate::failure::fail;
use crate::interrupt;
use crate::machine::pairing::PairMap;
use crate::net;
use crate::plan::{Connect, Role};
use crate::session::candidates::Candidates;
use crate::session::endpoint::Endpoint;
use crate::session::preflight;
use crate::text::warn;
use crate::transport::Transport;
use crate::transport::rdma::RdmaTransport;
use crate::verbs::path;

/// After the version's NUL, where perftest does not look: this end is rdma-gpu-bench, and has this set of further steps.
const NATIVE_MARK: [u8; 8] = *b"rgbench1";
/// Versions are kept in hundredths.
const OLDEST: u32 = 570;
/// The first version with the block of parameters. It sends one whatever its peer's version.
const WITH_PARAMETERS: u32 = 628;
const LARGEST_PAGE: u32 = 1 << 20;

pub struct Handshake {
    pub wire: Wire,
    pub endpoint: Endpoint,
    pub transport: RdmaTransport,
    /// perftest moves small messages around inside the larger of the two ends' pages.
    pub page: u64,
    /// The payload's seed, when the peer is this product and will check it.
    pub seed: Option<u64>,
}

/// What two of this product tell each other, which perftest's own steps leave out.
#[derive(Serialize, Deserialize)]
struct NativeHello {
    parameters: Vec<u8>,
    bidirectional: bool,
    on_device: bool,
    seed: u64,
}

pub fn handshake(invocation: &Invocation, pairs: &PairMap, printer: &Printer) -> Result<Handshake> {
    let mut candidates = Candidates::new(&invocation.placement, invocation.options.clone(), pairs)?;
    // What cannot work is refused before a peer is kept waiting.
    let reads_served =
        path::choose(&candidates.offer, &candidates.offer, &invocation.options)?.client.port.reads_served;
    if invocation.role == Role::Server && invocation.placement.kind() != Kind::Host {
        preflight::check_registration(&invocation.placement, invocation.options.clone(), pairs)?;
    }
    let (wire, version, is_native) = open(invocation, printer)?;
    let numbers = |step, own: u32| wire.swap_bytes(step, own.to_be_bytes(), &mut || Ok(())).map(u32::from_be_bytes);
    let own_page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.unwrap_or(4096) as u32;
    let page = numbers("page size", own_page)?.max(own_page);
    let line = numbers("cache line size", 64)?;
    if page > LARGEST_PAGE || line > page {
        fail!(Protocol, "the peer speaks of pages of {page} bytes and cache lines of {line}; it is not perftest");
    }

    // perftest tells its GID only once it is chosen, so each end chooses as if its peer were like itself.
    candidates.offer.hint = Some(wire.local_ip()?);
    let mut path = path::choose(&candidates.offer, &candidates.offer, &invocation.options)?;
    path.server = path.client.clone();
    if path.connect == Connect::Cm && !is_native {
        fail!(
            Unsupported,
            "rdma_cm, which -R and iWARP use, needs rdma-gpu-bench on both ends, and the peer is perftest"
        );
    }
    if invocation.flags.run_infinitely
        && invocation.flags.bidirectional
        && !invocation.row(1).receives(Role::Server)
        && !is_native
    {
        fail!(
            Unsupported,
            "with --run_infinitely perftest never reports its direction of -b; use -D, or this product on both ends"
        );
    }
    let digit = b'0' + (path.mtu / 128).ilog2() as u8;
    path.mtu = path.mtu.min(wire.swap("MTU", &[digit, 0], &mut || Ok(()), |from| match bytes(from)? {
        [digit @ b'1'..=b'5', 0] => Ok(128 << (digit - b'0')),
        _ => Err(malformed("it is no digit from 1 to 5")),
    })?);
    if invocation.options.mtu.is_some_and(|asked| asked != path.mtu) {
        warn(format_args!("the peer holds the MTU to {}", path.mtu));
    }
    if version >= WITH_PARAMETERS && (invocation.role == Role::Server || version == WITH_PARAMETERS) {
        compare_parameters(invocation, &wire, version, reads_served)?;
    }

    let mut endpoint = Endpoint::new(candidates, Some(&path), invocation.role, 1, &[])?;
    let mut transport = endpoint.open_rdma(path)?;
    endpoint.warnings.iter().for_each(warn);
    transport.guarantees().check_message(&invocation.row(invocation.largest()))?;
    let seed = is_native.then(|| greet_native_peer(invocation, &wire, &mut transport)).transpose()?;
    Ok(Handshake { wire, endpoint, transport, page: page.into(), seed })
}

/// The connection, the peer's version, and whether it is this product.
fn open(invocation: &Invocation, printer: &Printer) -> Result<(Wire, u32, bool)> {
    let port = invocation.flags.port;
    let timeout = invocation.options.timeout;
    let announce =
        |version: &[u8]| [&version[..version.len().min(7)], &[0; 8][version.len().min(7)..], &NATIVE_MARK].concat();
    let hear = |wire: &Wire| {
        wire.read("version", |from| {
            let message: [u8; 16] = bytes(from)?;
            let text = message.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
            let version = str::from_utf8(&text)
                .ok()
                .and_then(|text| text.parse::<f64>().ok())
                .map(|version| (version * 100.0).round() as u32)
                .filter(|version| *version >= OLDEST);
            Ok((
                version.ok_or_else(|| malformed("perftest 4.5 or later is needed"))?,
                text,
                message[8..] == NATIVE_MARK,
            ))
        })
    };
    if let Some(host) = &invocation.flags.host {
        let socket = net::dial(host, port, timeout);
        let socket =
            if invocation.flags.rdma_cm { socket.context("-R needs rdma-gpu-bench on both ends") } else { socket };
        let wire = Wire::new(socket?, Role::Client, timeout)?;
        wire.write("version", &announce(VERSION.as_bytes()))?;
        let (version, _, is_native) = hear(&wire)?;
        return Ok((wire, version, is_native));
    }
    let listener = net::bind(None, port)?;
    printer.banner()?;
    loop {
        interrupt::check()?;
        let Some((socket, _)) = net::accept(&listener) else { continue };
        let wire = Wire::new(socket, Role::Server, timeout)?;
        // A readiness probe connects and closes, and is no client.
        if wire.is_probe() {
            continue;
        }
        // A client that is sent its own version back takes every step that it would take with itself.
        let (version, text, is_native) = hear(&wire)?;
        wire.write("version", &announce(&text))?;
        return Ok((wire, version, is_native));
    }
}

fn compare_parameters(invocation: &Invocation, wire: &Wire, version: u32, reads_served: u8) -> Result<()> {
    let step = "block of parameters";
    if invocation.role == Role::Client {
        wire.write(step, &parameters::encode(invocation, reads_served, parameters::LENGTH))?;
    }
    let theirs = wire.read(step, parameters::read_either)?;
    if invocation.role == Role::Server {
        wire.write(step, &parameters::encode(invocation, reads_served, theirs.len()))?;
    } else if theirs.len() != parameters::LENGTH {
        fail!(Unsupported, "this perftest 6.28 was built without mlx5dv; make it the client");
    }
    parameters::compare(invocation, &theirs, Some(version))
}

fn greet_native_peer(invocation: &Invocation, wire: &Wire, transport: &mut RdmaTransport) -> Result<u64> {
    let own = NativeHello {
        parameters: parameters::encode(invocation, 0, parameters::LENGTH),
        bidirectional: invocation.flags.bidirectional,
        on_device: invocation.placement.kind() != Kind::Host,
        seed: getrandom::u64()?,
    };
    let peer = wire.exchange_ext("plan", &own, &mut || Ok(()))?;
    if peer.parameters.len() != parameters::LENGTH || peer.bidirectional != own.bidirectional {
        fail!(Unsupported, "the two ends differ in -b; give both the same program and flags");
    }
    parameters::compare(invocation, &peer.parameters, None)?;
    transport.peer_on_device = peer.on_device;
    Ok(own.seed ^ peer.seed)
}
