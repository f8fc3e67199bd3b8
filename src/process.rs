//! This process's limits, and child processes that do not outlive it.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid, setsid};

/// This very program, even if an upgrade has replaced its file.
pub fn own_binary() -> Command {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(env!("CARGO_PKG_NAME"));
    command
}

/// For a child of [`own_binary`], which `ps` and `top` would otherwise call `exe`.
pub fn restore_name() -> nix::Result<()> {
    nix::sys::prctl::set_name(c"rdma-gpu-bench")
}

/// The child gets `signal` when the thread that spawns it ends.
pub fn end_with_parent(command: &mut Command, signal: Signal) -> &mut Command {
    let parent = getpid();
    let prepare = move || {
        set_pdeathsig(signal)?;
        // The parent may have ended before the signal was asked for.
        if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes two system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}

/// The child leads a session of its own, so it has no terminal to ask for a password on, and Ctrl-C does not reach it.
pub fn without_terminal(command: &mut Command) -> &mut Command {
    // SAFETY: between fork and exec the closure makes one system call.
    unsafe { command.pre_exec(|| Ok(setsid().map(drop)?)) }
}

/// Takes all that the hard limits allow of locked memory and descriptors, which registrations and queues use up.
pub fn raise_limits() {
    for resource in [Resource::RLIMIT_MEMLOCK, Resource::RLIMIT_NOFILE] {
        // What is refused here is explained where it comes to matter.
        let _ = getrlimit(resource).and_then(|(_, hard)| setrlimit(resource, hard, hard));
    }
}
