//! From two processes to two ends that agree: versions, page size, MTU and parameters.

use anyhow::{Context, Result};
use backends::Kind;
use serde::{Deserialize, Serialize};

use super::job::Job;
use super::parameters;
use super::printer::Printer;
use super::wire::{VERSION, Wire, bytes, malformed};
use crate::failure::fail;
use crate::interrupt;
use crate::peer::site::Site;
use crate::peer::survey::Survey;
use crate::peer::{Surroundings, greeting, listener};
use crate::plan::{Connect, Role};
use crate::text::warn;
use crate::verbs::path;

/// After the version's NUL, where perftest does not look: this end is rdma-gpu-bench, and has this set of further steps.
const KIN: [u8; 8] = *b"rgbench1";
/// Versions are kept in hundredths.
const OLDEST: u32 = 570;
/// The first version with the block of parameters. It sends one whatever its peer's version.
const WITH_PARAMETERS: u32 = 628;
const LARGEST_PAGE: u32 = 1 << 20;

pub struct Meeting {
    pub wire: Wire,
    pub site: Site,
    /// perftest moves small messages around inside the larger of the two ends' pages.
    pub page: u64,
    /// The payload's seed, when the peer is this product and will check it.
    pub seed: Option<u64>,
}

/// What two of this product tell each other, which perftest's own steps leave out.
#[derive(Serialize, Deserialize)]
struct Kinship {
    parameters: Vec<u8>,
    bidirectional: bool,
    on_device: bool,
    seed: u64,
}

pub fn meet(job: &Job, surroundings: &Surroundings, printer: &Printer) -> Result<Meeting> {
    let mut survey = Survey::new(&job.placement, job.fabric, surroundings)?;
    // What cannot work is refused before a peer is kept waiting.
    let reads_served = path::choose(&survey.offer, &survey.offer, &job.fabric)?.client.port.reads_served;
    let (wire, version, is_kin) = open(job, printer)?;
    let numbers = |step, own: u32| wire.swap_bytes(step, own.to_be_bytes(), &mut || Ok(())).map(u32::from_be_bytes);
    let own_page = nix::unistd::sysconf(nix::unistd::SysconfVar::PAGE_SIZE)?.unwrap_or(4096) as u32;
    let (page, line) = (numbers("page size", own_page)?.max(own_page), numbers("cache line size", 64)?);
    if page > LARGEST_PAGE || line > page {
        fail!(Protocol, "the peer speaks of pages of {page} bytes and cache lines of {line}; it is not perftest");
    }

    // perftest tells its GID only once it is chosen, so each end chooses as if its peer were like itself.
    survey.offer.hint = Some(wire.local_ip()?);
    let mut path = path::choose(&survey.offer, &survey.offer, &job.fabric)?;
    path.server = path.client.clone();
    if path.connect == Connect::Cm && !is_kin {
        fail!(
            Unsupported,
            "rdma_cm, which -R and iWARP use, needs rdma-gpu-bench on both ends, and the peer is perftest"
        );
    }
    if job.flags.run_infinitely && job.flags.bidirectional && !job.row(1).receives(Role::Server) && !is_kin {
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
    if job.fabric.mtu.is_some_and(|asked| asked != path.mtu) {
        warn(format_args!("the peer holds the MTU to {}", path.mtu));
    }
    if version >= WITH_PARAMETERS && (job.role == Role::Server || version == WITH_PARAMETERS) {
        compare_parameters(job, &wire, version, reads_served)?;
    }

    let mut site = Site::new(survey, Some(path), job.role, 1, &[])?;
    site.warnings.iter().for_each(warn);
    site.check_size(job.largest())?;
    let seed = is_kin.then(|| greet_kin(job, &wire, &mut site)).transpose()?;
    Ok(Meeting { wire, site, page: page.into(), seed })
}

/// The connection, the peer's version, and whether it is this product.
fn open(job: &Job, printer: &Printer) -> Result<(Wire, u32, bool)> {
    let (port, timeout) = (job.flags.port, job.fabric.timeout);
    let announce = |version: &[u8]| [&version[..version.len().min(7)], &[0; 8][version.len().min(7)..], &KIN].concat();
    let hear = |wire: &Wire| {
        wire.read("version", |from| {
            let message: [u8; 16] = bytes(from)?;
            let text = message.split(|byte| *byte == 0).next().unwrap_or_default().to_vec();
            let version = str::from_utf8(&text)
                .ok()
                .and_then(|text| text.parse::<f64>().ok())
                .map(|version| (version * 100.0).round() as u32)
                .filter(|version| *version >= OLDEST);
            Ok((version.ok_or_else(|| malformed("perftest 4.5 or later is needed"))?, text, message[8..] == KIN))
        })
    };
    if let Some(host) = &job.flags.host {
        let socket = greeting::dial(host, port, timeout);
        let socket = if job.flags.rdma_cm { socket.context("-R needs rdma-gpu-bench on both ends") } else { socket };
        let wire = Wire::new(socket?, Role::Client, timeout)?;
        wire.write("version", &announce(VERSION.as_bytes()))?;
        let (version, _, is_kin) = hear(&wire)?;
        return Ok((wire, version, is_kin));
    }
    let listener = listener::bind(None, port)?;
    printer.banner()?;
    loop {
        interrupt::check()?;
        let Some((socket, _)) = listener::accept(&listener) else { continue };
        let wire = Wire::new(socket, Role::Server, timeout)?;
        // A readiness probe connects and closes, and is no client.
        if wire.is_probe() {
            continue;
        }
        // A client that hears its own version behaves as with its own kind.
        let (version, text, is_kin) = hear(&wire)?;
        wire.write("version", &announce(&text))?;
        return Ok((wire, version, is_kin));
    }
}

fn compare_parameters(job: &Job, wire: &Wire, version: u32, reads_served: u8) -> Result<()> {
    let step = "block of parameters";
    if job.role == Role::Client {
        wire.write(step, &parameters::encode(job, reads_served, parameters::LENGTH))?;
    }
    let theirs = wire.read(step, parameters::read_either)?;
    if job.role == Role::Server {
        wire.write(step, &parameters::encode(job, reads_served, theirs.len()))?;
    } else if theirs.len() != parameters::LENGTH {
        fail!(Unsupported, "this perftest 6.28 was built without mlx5dv; make it the client");
    }
    parameters::compare(job, &theirs, Some(version))
}

fn greet_kin(job: &Job, wire: &Wire, site: &mut Site) -> Result<u64> {
    let own = Kinship {
        parameters: parameters::encode(job, 0, parameters::LENGTH),
        bidirectional: job.flags.bidirectional,
        on_device: job.placement.kind() != Kind::Host,
        seed: getrandom::u64()?,
    };
    let peer = wire.confide("plan", &own, &mut || Ok(()))?;
    if peer.parameters.len() != parameters::LENGTH || peer.bidirectional != own.bidirectional {
        fail!(Unsupported, "the two ends differ in -b; give both the same program and flags");
    }
    parameters::compare(job, &peer.parameters, None)?;
    site.peer_on_device = peer.on_device;
    Ok(own.seed ^ peer.seed)
}
