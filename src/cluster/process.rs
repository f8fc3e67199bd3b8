//! Child processes that do not outlive their parent.

use std::os::unix::process::CommandExt;
use std::process::Command;

use nix::errno::Errno;
use nix::sys::prctl::set_pdeathsig;
use nix::sys::signal::Signal;
use nix::unistd::{getpid, getppid, setsid};

/// The child gets `signal` when the thread that spawns it ends. It leads a session of its own, so it has no terminal
/// to ask for a password on, and Ctrl-C does not reach it.
pub fn tie(command: &mut Command, signal: Signal) -> &mut Command {
    let parent = getpid();
    let prepare = move || {
        setsid()?;
        set_pdeathsig(signal)?;
        if getppid() == parent { Ok(()) } else { Err(Errno::ESRCH.into()) }
    };
    // SAFETY: between fork and exec the closure makes three system calls, and neither allocates nor locks.
    unsafe { command.pre_exec(prepare) }
}
