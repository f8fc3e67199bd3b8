use std::io::IsTerminal;
use std::net::{IpAddr, TcpStream, ToSocketAddrs};
use std::os::fd::AsFd;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::Result;
use backends::Kind;
use base::failure::{Failure, Status, fail};
use base::interrupt;
use base::net;
use base::process;
use base::spawn;
use base::text::log;
use base::text::{count, say, warn};
use engine::measure::result::RunResult;
use engine::protocol::greeting::{TOKEN_VARIABLE, Token};
use engine::server::locks::{MAX_MEMORY, ResourceLocks, Slot};
use engine::server::{end_if_stuck, listener};
use engine::session::preflight;
use engine::session::server::{Defaults, Session};
use nix::sys::signal::Signal;
use plan::units::parse_size;
use plan::{Memory, NicChoice, PathOptions, Placement};
use verbs::{Device, disable_scatter_to_cqe};

use super::machine_flags::MachineFlags;
use super::output_flags::OutputFlags;
use crate::report::{Document, Format};

pub const DEFAULT_PORT: u16 = 18520;
/// A vendor's runtime can take a minute to start.
const MEMORY_CHECK_TIMEOUT: Duration = Duration::from_secs(90);

#[derive(clap::Args)]
#[command(after_help = "Examples:
  rdma-gpu-bench server                                         each client says what to run
  RDMA_GPU_BENCH_TOKEN=secret rdma-gpu-bench server             only for clients that hold the secret
  rdma-gpu-bench server --mem host --once --out run.json

It serves 64 clients at once; runs that want the same NIC port take turns. --out holds the latest run.")]
pub struct Flags {
    /// The address to listen on [default: all]
    #[arg(long, value_name = "ADDR", value_parser = parse_address)]
    listen: Option<IpAddr>,
    /// The TCP port; 0 takes a free one
    #[arg(long, default_value_t = DEFAULT_PORT)]
    port: u16,
    /// The NIC for clients that name none
    #[arg(long, value_name = "NAME[:PORT]")]
    nic: Option<NicChoice>,
    /// The memory for clients that name none [default: the client's kind]
    #[arg(long, value_name = "KIND")]
    mem: Option<Memory>,
    /// Serve one client, and exit with its run's status
    #[arg(long)]
    once: bool,
    /// The most buffer memory for all clients together
    #[arg(long, value_name = "SIZE", value_parser = parse_size, default_value = "16G")]
    max_memory: u64,
    /// Be a server's child, for the client on stdin.
    #[arg(long, hide = true)]
    slot: Option<Slot>,
    /// Be a server's child that only tries to register the memory of --mem.
    #[arg(long, hide = true)]
    check_memory: bool,
    #[command(flatten)]
    machine: MachineFlags,
    #[command(flatten)]
    output: OutputFlags,
}

fn parse_address(text: &str) -> Result<IpAddr, String> {
    let first = (text.trim_matches(['[', ']']), 0).to_socket_addrs().ok().and_then(|mut addresses| addresses.next());
    first
        .map(|address| address.ip())
        .ok_or("give an address or a name of this machine, and the port with --port".into())
}

pub fn run(flags: Flags) -> Result<Status> {
    if flags.check_memory {
        return Ok(check_memory(flags));
    }
    interrupt::catch()?;
    if let Some(slot) = flags.slot {
        return serve_one(flags, slot);
    }
    if flags.max_memory >= MAX_MEMORY {
        fail!(Usage, "--max-memory is out of range; give less than 1024T");
    }
    let token = Token::from_environment()?;
    flags.output.open::<RunResult>()?;
    let devices = Device::names();
    match (&flags.nic, &devices) {
        (Some(nic), _) => drop(Device::open(&nic.name)?),
        (None, Err(error)) => warn(format_args!("only --transport tcp will work: {error:#}")),
        (None, Ok(_)) => {}
    }
    if devices.is_ok() && flags.mem.as_ref().is_some_and(|memory| memory.kind != Kind::Host) {
        await_memory_check()?;
    }
    let listener = net::bind(flags.listen, flags.port)?;
    if token.is_none() {
        warn(format_args!(
            "anyone on a private address or on this host's subnets can run a benchmark here; set {TOKEN_VARIABLE} to require a secret"
        ));
    }
    say(format_args!("listening on {}", listener.local_addr()?));
    let child = |slot: Slot| as_child(&format!("--slot={slot}"));
    Ok(match listener::serve(&listener, token, flags.once, child)?.code() {
        Some(0) => Status::Passed,
        Some(1) => Status::Failed,
        _ => Status::Incomplete,
    })
}

/// This command again, with one more flag.
fn as_child(flag: &str) -> Command {
    let mut command = process::own_binary();
    command.args(std::env::args_os().skip(1)).arg(flag).env_remove(TOKEN_VARIABLE);
    process::end_with_parent(&mut command, Signal::SIGTERM);
    command
}

/// The check has a process of its own, so that the server holds no accelerator while it waits for clients.
fn await_memory_check() -> Result<()> {
    let mut child = as_child("--check-memory").spawn().map_err(|error| spawn::refused("process", &error))?;
    let began = Instant::now();
    while began.elapsed() < MEMORY_CHECK_TIMEOUT {
        let ended = child.try_wait()?;
        interrupt::check()?;
        match ended {
            Some(status) if status.success() => return Ok(()),
            Some(status) => {
                warn(format_args!("a trial of --mem crashed ({status}); run `rdma-gpu-bench doctor`"));
                return Ok(());
            }
            None => std::thread::sleep(Duration::from_millis(10)),
        }
    }
    warn("a trial of --mem hangs; see the kernel's log");
    // A process that is stuck in a driver may not end, so it is not waited for.
    Ok(child.kill()?)
}

/// Only a warning, since a client may ask for TCP, another NIC or other memory.
fn check_memory(flags: Flags) -> Status {
    let pairs = flags.machine.pairs();
    let placement = Placement { memory: flags.mem, nic: flags.nic, ..Placement::default() };
    if let Err(error) = preflight::check_registration(&placement, PathOptions::default(), &pairs) {
        warn(format_args!("RDMA clients that take this server's --mem will fail: {error:#}"));
    }
    Status::Passed
}

fn serve_one(flags: Flags, slot: Slot) -> Result<Status> {
    process::restore_name()?;
    let socket = TcpStream::from(std::io::stdin().as_fd().try_clone_to_owned()?);
    let caller = socket.peer_addr().map_or("a client".into(), |address| address.ip().to_canonical().to_string());
    let output = flags.output.open::<RunResult>()?;
    let pairs = flags.machine.pairs();
    let locks = ResourceLocks::open(slot, flags.max_memory)?;
    let served = Session::accept(socket, &Defaults { nic: flags.nic, memory: flags.mem }).and_then(|session| {
        if session.uses_device_memory() {
            // SAFETY: reading a request starts no thread.
            unsafe { disable_scatter_to_cqe() };
        }
        session.serve(&pairs, Some(&locks), |has_gone| {
            if let Err(error) = std::thread::Builder::new().spawn(|| end_if_stuck(has_gone)) {
                log(format_args!("{caller}: no watchdog: {}", spawn::no_thread(error)));
            }
        })
    });
    drop(locks);
    let result = match served {
        Ok(result) => result,
        Err(error) => {
            return Ok(Failure::of(&error).status()).inspect(|_| log(format_args!("{caller}: refused: {error:#}")));
        }
    };
    match &result.error {
        Some(error) => log(format_args!("{caller}: error: {error}")),
        None => log(format_args!("{caller}: done, {}", count(result.results.len(), "row"))),
    }
    // A server that stays up keeps tables out of its log.
    if output.stdout != Format::Table || flags.once || std::io::stdout().is_terminal() {
        return output.finish(result);
    }
    let status = result.outcome();
    output.save(&Document { head: output.head.clone(), body: result }).map(|()| status)
}
