//! Drives the binary as its users do, over the models in tests/lab.
#![allow(dead_code, reason = "each test program uses its own part")]

pub mod relay;

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::{NamedTempFile, TempDir};

pub const BINARY: &str = env!("CARGO_BIN_EXE_rdma-gpu-bench");
/// Only a hang takes this long.
const TIMEOUT: Duration = Duration::from_secs(240);

/// Whether a header under /usr/include has this name, which tells how new the system's library is.
pub fn declares(header: &str, name: &str) -> bool {
    std::fs::read_to_string(format!("/usr/include/{header}")).expect("scripts/setup installs it").contains(name)
}

/// Debian 12's cannot, and Debian 13's can.
pub fn libefa_writes() -> bool {
    declares("infiniband/efadv.h", "EFADV_DEVICE_ATTR_CAPS_RDMA_WRITE")
}

pub fn in_project(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

/// One test's own fabric, sysfs tree and scratch folder.
pub struct Lab {
    folder: TempDir,
    wrappers: Vec<PathBuf>,
    variables: Vec<(String, String)>,
}

impl Lab {
    pub fn new() -> Self {
        let lab = Self { folder: TempDir::new().unwrap(), wrappers: Vec::new(), variables: Vec::new() };
        fs::create_dir(lab.path("sys")).unwrap();
        lab
    }

    /// Every command runs under this script of tests/lab, such as `model-rocm`.
    pub fn under(mut self, wrapper: &str) -> Self {
        self.wrappers.push(in_project("tests/lab").join(wrapper));
        self
    }

    pub fn with(mut self, variable: &str, value: &str) -> Self {
        self.variables.push((variable.into(), value.into()));
        self
    }

    /// With conda-forge's rdma-core in place of the system's. Only ignored tests with `newer_rdma_core` in their names use it.
    pub fn on_newer_rdma_core(self) -> Self {
        let prefix = std::env::var("RDMA_GPU_BENCH_TEST_RDMA_CORE").expect("scripts/test sets it");
        self.with("LD_LIBRARY_PATH", &format!("{prefix}/lib"))
    }

    /// Commands run in this folder, and `sys` is their sysfs.
    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    /// `program` on model NICs with these settings, or with no NIC. `arguments` are split as a shell would.
    /// Settings that name a `provider` are those of tests/lab/uverbs-model, whose first complaint ends the program.
    pub fn program(&self, nic: Option<&str>, program: &str, arguments: &str) -> Command {
        let mut command = Command::new("env");
        command.args(&self.wrappers);
        if let Some(settings) = nic.filter(|settings| settings.contains("provider=")) {
            command.arg(in_project("tests/lab/uverbs-model/model-uverbs")).arg(format!("abort=1 {settings}"));
            command.env("MODEL_UVERBS_DIR", self.path("uverbs"));
        } else if let Some(settings) = nic {
            command.arg(in_project("tests/lab/model-nic")).arg(settings);
        }
        command.arg(program).args(shlex::split(arguments).unwrap()).current_dir(self.folder.path());
        command.env("MODEL_NIC_DIR", self.path("fabric")).env("SYSFS_PATH", self.path("sys"));
        command.env("TMPDIR", self.folder.path()).env_remove("RDMA_GPU_BENCH_TOKEN").envs(self.variables.clone());
        command
    }

    /// The product on model NICs.
    pub fn command(&self, nic: &str, arguments: &str) -> Command {
        self.program(Some(nic), BINARY, arguments)
    }

    pub fn run(&self, nic: &str, arguments: &str) -> Ran {
        run(&mut self.command(nic, arguments))
    }

    pub fn run_without_nic(&self, arguments: &str) -> Ran {
        run(&mut self.program(None, BINARY, arguments))
    }

    /// A server on a free port of loopback.
    pub fn server(&self, nic: &str, arguments: &str) -> Server {
        Server::start(&mut self.command(nic, &format!("server --listen 127.0.0.1 --port 0 {arguments}")))
    }
}

pub fn run(command: &mut Command) -> Ran {
    Running::start(command).finish()
}

/// Waits until `look` finds something.
#[track_caller]
pub fn eventually<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(began.elapsed() < TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(5));
    }
}

/// The socket that finds it never listens. A child that another test is starting holds a copy for a moment, which would
/// pass for the server.
pub fn free_port() -> u16 {
    let socket = socket2::Socket::new(socket2::Domain::IPV4, socket2::Type::STREAM, None).unwrap();
    socket.set_reuse_address(true).unwrap();
    socket.bind(&std::net::SocketAddr::from(([127, 0, 0, 1], 0)).into()).unwrap();
    socket.local_addr().unwrap().as_socket().unwrap().port()
}

/// A process that is killed when the test ends.
pub struct Running {
    child: Child,
    stdout: NamedTempFile,
    stderr: NamedTempFile,
}

impl Running {
    pub fn start(command: &mut Command) -> Self {
        let (stdout, stderr) = (NamedTempFile::new().unwrap(), NamedTempFile::new().unwrap());
        let append = |file: &NamedTempFile| File::options().append(true).open(file.path()).unwrap();
        let child = command.stdin(Stdio::null()).stdout(append(&stdout)).stderr(append(&stderr)).spawn().unwrap();
        Self { child, stdout, stderr }
    }

    pub fn pid(&self) -> Pid {
        Pid::from_raw(self.child.id() as i32)
    }

    pub fn signal(&self, signal: Signal) {
        kill(self.pid(), signal).unwrap();
    }

    /// The processes that it started and has not reaped.
    pub fn children(&self) -> Vec<Pid> {
        let parent = format!("PPid:\t{}\n", self.pid());
        let pids = fs::read_dir("/proc").unwrap().filter_map(|entry| entry.ok()?.file_name().to_str()?.parse().ok());
        let is_child = |pid: &i32| fs::read_to_string(format!("/proc/{pid}/status")).is_ok_and(|s| s.contains(&parent));
        pids.filter(is_child).map(Pid::from_raw).collect()
    }

    pub fn descriptors(&self) -> usize {
        fs::read_dir(format!("/proc/{}/fd", self.pid())).unwrap().count()
    }

    /// Both streams so far.
    pub fn output(&self) -> String {
        text_of(&self.stdout) + &text_of(&self.stderr)
    }

    /// Waits for a whole line that holds `text`, and returns it.
    #[track_caller]
    pub fn wait_for(&mut self, text: &str) -> String {
        eventually(text, || {
            let ended = self.child.try_wait().unwrap();
            let output = self.output();
            let line = output.split_inclusive('\n').find(|line| line.contains(text) && line.ends_with('\n'));
            assert!(line.is_some() || ended.is_none(), "it ended without {text:?}:\n{output}");
            line.map(|line| line.trim_end().to_owned())
        })
    }

    #[track_caller]
    pub fn finish(mut self) -> Ran {
        let status = eventually("the process to end", || self.child.try_wait().unwrap());
        Ran { code: status.code(), stdout: text_of(&self.stdout), stderr: text_of(&self.stderr) }
    }
}

fn text_of(file: &NamedTempFile) -> String {
    String::from_utf8_lossy(&fs::read(file.path()).unwrap()).into_owned()
}

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub struct Server {
    pub process: Running,
    pub port: u16,
}

impl Server {
    pub fn start(command: &mut Command) -> Self {
        let mut process = Running::start(command);
        let port = process.wait_for("listening on ").rsplit(':').next().unwrap().parse().unwrap();
        Self { process, port }
    }

    /// The arguments of a client of this server.
    pub fn client(&self, arguments: &str) -> String {
        format!("client 127.0.0.1 --port {} {arguments}", self.port)
    }
}

pub struct Ran {
    /// `None` after a signal.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Ran {
    #[track_caller]
    pub fn exits(self, code: i32) -> Self {
        assert_eq!(self.code, Some(code), "stdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    /// Either stream holds `text`.
    #[track_caller]
    pub fn says(self, text: &str) -> Self {
        let found = self.stdout.contains(text) || self.stderr.contains(text);
        assert!(found, "no {text:?} in\nstdout:\n{}\nstderr:\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.stdout).unwrap_or_else(|error| panic!("{error}:\n{}\n{}", self.stdout, self.stderr))
    }
}

#[track_caller]
pub fn json_file(path: impl AsRef<Path>) -> Value {
    serde_json::from_str(&fs::read_to_string(path).unwrap()).unwrap()
}

/// The number at a JSON pointer, such as `/results/0/gbps`.
#[track_caller]
pub fn number(document: &Value, pointer: &str) -> f64 {
    document.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("no number at {pointer} in {document}"))
}

/// A result's rows, each of which passed its payload check.
#[track_caller]
pub fn verified_rows(result: &Value) -> &[Value] {
    let rows = result["results"].as_array().unwrap();
    assert!(result["error"].is_null() && !rows.is_empty(), "{result}");
    rows.iter().for_each(|row| assert!(row["verified"] == true && number(row, "/checked_bytes") > 0.0, "{row}"));
    rows
}
